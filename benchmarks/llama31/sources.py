"""C4 for each model size, and 405B's checkpoint, with the MD5s of MLCommons' lists."""

from mlperf_train.benchmarks.llama31.settings import SIZES, Llama31Settings
from mlperf_train.interface.sources import Hosted, Source

_C4_LICENCE = "C4's, ODC-By 1.0, with Common Crawl's terms of use"
C4 = {
    "8b": Source(
        "DATADIR",
        {
            "c4-train.en_6_text_document.idx": "78b6262d170c7c9839253fdb4f944057",
            "c4-train.en_6_text_document.bin": "c781dc1a0eeb5a0322ad3b528e25027e",
            "c4-validation-91205-samples.en_text_document.idx": "32d3afd6f81d320ca88c6675c27cf26f",
            "c4-validation-91205-samples.en_text_document.bin": "85944abe86263a9a12f283b34af10a2b",
        },
        Hosted("llama-3-1-8b-preprocessed-c4-dataset", _C4_LICENCE, "LICENSE.txt"),
    ),
    "405b": Source(
        "DATADIR",
        {
            "c4-train.en_6_text_document.idx": "f7f371b9f12e10575320852f24f806a4",
            "c4-train.en_6_text_document.bin": "1f035b146145160af9b8b89838dce4b1",
            "c4-train.en_7_text_document.idx": "d273e3493fcbeba00a2506155798464e",
            "c4-train.en_7_text_document.bin": "533ddfd80e013aaac8093b5fc4b5df59",
            "c4-validation-91205-samples.en_text_document.idx": "fc7d87bf408e11d9798f31bd2c579182",
            "c4-validation-91205-samples.en_text_document.bin": "0d99b29ccbce1c57382c6f60242ef5d5",
        },
        Hosted("mixtral-8x22b-preprocessed-c4-dataset", _C4_LICENCE),
    ),
}
_CHECKPOINT = Source(
    "MODEL",
    {
        "context/io.json": "24310e80e00a2505a0d9f32a4638ee7e",
        "context/model.yaml": "1b89ebc8e57f5141c7f7ca3fcf2d2165",
        "context/nemo_tokenizer/special_tokens_map.json": "4b3afa18fffa4e1e60e3de9cc83a6dab",
        "context/nemo_tokenizer/tokenizer.json": "f97dc2d5d300c4703d55dede68005737",
        "context/nemo_tokenizer/tokenizer_config.json": "4c65ed3274dc15ae84fb4bc75da8f346",
        "weights/.metadata": "9d1f5f89305fab61d3d160a1109c1ae2",
        "weights/__0_0.distcp": "5a9a674362eaf1bca18c608dfe5d0bf5",
        "weights/__0_1.distcp": "207c6538315deb2073641948a4ff97c1",
        "weights/common.pt": "e7d7c6ae8e9774a5d5d85622965a9343",
        "weights/metadata.json": "d102bc956936ac1a049d295fae8b9a18",
    },
    Hosted(
        "llama3-1-405b-nemo-hf-checkpoint",
        "Llama 3.1's, for MLPerf benchmarks under Meta's side letter to MLCommons",
        host="https://llama3-1.mlcommons-storage.org",
        agreement="https://llama3-1.mlcommons.org",
    ),
)


def sources(settings: Llama31Settings) -> list[Source]:
    starts_from_weights = settings.model_size == "405b" and (settings.model or settings.sizes == SIZES["405b"])
    return [C4[settings.model_size], *([_CHECKPOINT] if starts_from_weights else [])]


SOURCES = sources
