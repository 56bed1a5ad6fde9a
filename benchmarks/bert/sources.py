"""The public text and checkpoint, with the MD5s of MLCommons' lists."""

from dataclasses import replace

from mlperf_train.benchmarks.bert.settings import BertSettings
from mlperf_train.interface.sources import Hosted, Source

_ARCHIVE, _TEXT, _SAMPLES, _PACKED_ROWS = 4.8, 13, 105, 165  # Estimates, in GB.

_WIKIPEDIA = Source(
    "DATADIR",
    {
        "bert_reference_results_text_md5.txt": "7d3a0619cb8bf7e829af99fa5c29daa8",
        "results_text.tar.gz": "6f71334b0458c6c85142f5b20962fcc6",
    },
    Hosted("bert-preprocessed-wikipedia-dataset", "Wikipedia's, CC BY-SA", "License.txt"),
    unpacked=("bert_reference_results_text_md5.txt", "results4"),
)
_CHECKPOINT = Source(
    "MODEL",
    {
        "bert_config.json": "7f59165e21b7d566db610ff6756c926b",
        "vocab.txt": "64800d5d8528ce344256daf115d4965e",
        "tf1_ckpt/model.ckpt-28252.index": "f97de3ae180eb8d479555c939d50d048",
        "tf1_ckpt/model.ckpt-28252-003.data-00000-of-00001": "50797acd537880bfb5a7ade80d976129",
    },
    Hosted("bert-input-files", "that of MLCommons' checkpoint", "tf1_ckpt/License.txt"),
    other_names={"tf1_ckpt/model.ckpt-28252.data-00000-of-00001": "50797acd537880bfb5a7ade80d976129"},
)


def sources(settings: BertSettings) -> list[Source]:
    derived = _TEXT + _SAMPLES + _PACKED_ROWS * settings.packed_rows
    return [replace(_WIKIPEDIA, derived_ratio=derived / _ARCHIVE), _CHECKPOINT]


SOURCES = sources
