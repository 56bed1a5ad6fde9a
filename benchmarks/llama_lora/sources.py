"""GovReport and the fused checkpoint that MLCommons hosts for its members, with the MD5s of its lists."""

from functools import partial

from mlperf_train.benchmarks.llama_lora.settings import LlamaLoraSettings
from mlperf_train.interface.sources import Hosted, Source

_for_members = partial(Hosted, host="https://llama2.mlcommons-storage.org", agreement="https://llama2.mlcommons.org")
_SHARDS = """
    3614026360d3afa04991abbe48ad912b e67074574d0652f26b119191acafb17e 1029eabcbf2be3608c1df803be83ad5e
    bee5b2f47b72b90a65df0ad18d48ef22 ce44ace7db76b2cef90b3247949a0be0 b6c1d6971de61d86201ed4df4945e9ed
    b53c3261be4f37ce907d4d667ef863c0 23bf8ec3ae9192dbcb6bd9556e86017c 384e477fc0b05fc13d339bc0c7b5830d
    a29cb7b96fea11ea9202adbe0a253685 f7f02175114d8c7eff3e2d9bf6a113e4 2ba3f79fa5787e4688b5315f65f108f6
    bf6d396127f6903a22f7d80ba2f64628 5d246c98a1b3736dc35498749edf271d 2ce1abcd687e778ffe2a5e508ca3d97e
    cfff03841a00732dc2a123003aa7659a 00db20e18c5a071f026cf3fea4a949f6 9e36616982d5d8dc6848a4e0b69209e4
    3b04142bfb2c7918973e211b4ab14de3 a89973f379f0029e8f1fcc697000bfd9 69e086dfeaddda1f4bcca47a27c3b93e
    4a81907e266a3b349acf380c21e6c677 2b47ec37f9f168d50fc8332619e92664 f35919dcafedaca5091a46c7b37e1d95
    07bc5edc4bfb782ac21bcad10d2c53ac d6a6f548d8bdde31b19bfe80938f62c0 c0747c6556bc9a94dd58b69e165bb395
    fbc5de0d8b2c638dc3cc69ea2240b36e 9cdfa58493a21d852a529bae65f19266
"""
_REPORTS = Source(
    "DATADIR",
    {
        "train-00000-of-00001.parquet": "95915d6ec74f30323a348cf1d7531800",
        "validation-00000-of-00001.parquet": "9081197184107757d172c71032c11725",
    },
    _for_members("scrolls-gov-report-8k", "the terms that MLCommons' members accept for Llama 2"),
)
_CHECKPOINT = Source(
    "MODEL",
    {
        "config.json": "cdd7c20ebf8b2692b30ec126ac82deec",
        "model.safetensors.index.json": "5811e028335f2828f3561729623de563",
        **{f"model-{number:05}-of-00029.safetensors": md5 for number, md5 in enumerate(_SHARDS.split(), 1)},
    },
    _for_members(
        "llama-2-70b-fused-qkv-mlperf",
        "Llama 2's, for MLPerf benchmarks under Meta's side letter to MLCommons",
        "LICENSE.txt",
    ),
)


def sources(settings: LlamaLoraSettings) -> list[Source]:
    return [_REPORTS, _CHECKPOINT]


SOURCES = sources
