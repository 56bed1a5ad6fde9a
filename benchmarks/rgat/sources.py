"""The files of IGBH-full that training needs, with the MD5s of MLCommons' list."""

from mlperf_train.benchmarks.rgat.settings import RgatSettings
from mlperf_train.interface.sources import Hosted, Source

_FILES = {
    "paper/node_feat": "71058b9ac8011bafa1c5467504452d13",
    "paper/node_label_2K": "6eccab9a14f92f42be5b367c39002031",
    "author/node_feat": "2ec2512b554088381c04ec013e893c8d",
    "institute/node_feat": "12eaeced22d17b4e97d4b4742331c819",
    "fos/node_feat": "3ef3df19e2475c387fec10bac82773df",
    "journal/node_feat": "49d51b554b3004f10bee19d1c7f9b416",
    "conference/node_feat": "898ff529b8cf972261fedd50df6377f8",
    "paper__cites__paper/edge_index": "f4897f53636c04a9c66f6063ec635c16",
    "paper__written_by__author/edge_index": "df39fe44bbcec93a640400e6d81ffcb5",
    "author__affiliated_to__institute/edge_index": "e35dba208f81e0987207f78787c75711",
    "paper__topic__fos/edge_index": "427fb350a248ee6eaa8c21cde942fda4",
    "paper__published__journal/edge_index": "38505e83bde8e5cf94ae0a85afa60e13",
    "paper__venue__conference/edge_index": "541b8d43cd93579305cfb71961e10a7d",
}
_COARSE_LABELS = {"paper/node_label_19": "be6fda45566e679bdb05ebea98ad16d4"}
_LIST = Hosted("gnn-igbh-dataset-full", "that of the Illinois Graph Benchmark", "full/processed/LICENSE.txt")
_DERIVED_RATIOS = {"fp16": 0.55, "fp8": 0.31}


def sources(settings: RgatSettings) -> list[Source]:
    files = _FILES | (_COARSE_LABELS if settings.num_classes == 19 else {})
    checksums = {f"full/processed/{name}.npy": md5 for name, md5 in files.items()}
    return [Source("DATADIR", checksums, _LIST, derived_ratio=_DERIVED_RATIOS[settings.feature_dtype])]


SOURCES = sources
