"""The public data and frozen networks, with the MD5s of MLCommons' lists."""

from pathlib import Path

from mlperf_train.benchmarks.stable_diffusion.settings import StableDiffusionSettings
from mlperf_train.interface.sources import Hosted, Place, Source

CAPTIONS, STATISTICS = "val2014_30k.tsv", "val2014_30k_stats.npz"
CHECKPOINT, INCEPTION = "512-base-ema.ckpt", "pt_inception-2015-12-05-6726825d.pth"
CLIP, CLIP_CONFIG = "open_clip_pytorch_model.bin", "open_clip_config.json"


def sources(settings: StableDiffusionSettings) -> list[Source]:
    md5s = Path(__file__).with_name("moments_md5.txt").read_text().split()
    moments = {f"{number:05}.tar": md5 for number, md5 in enumerate(md5s)}
    clip = {CLIP: "2aa6c46521b165a0daeb8cdc6668c7d3", CLIP_CONFIG: "d3f38d84385d6961866d411a4edeecb7"}
    coco = "COCO's terms of use"
    lists: list[tuple[Place, str, str, dict[str, str]]] = [
        ("DATADIR", "laion-400m-filtered-moments-dataset", "that of each picture, CC BY", moments),
        ("DATADIR", "coco2014-validation-prompts-dataset", coco, {CAPTIONS: "08d5d5c48c312b2417e92817576d7d3c"}),
        ("DATADIR", "coco2014-validation-stats-dataset", coco, {STATISTICS: "0edca44fc9c0ca63f075d1dbe009eb71"}),
        ("MODEL", "sd-checkpoint", "CreativeML Open RAIL++-M", {CHECKPOINT: "acec06c7696a136a3a24abd6e3eb45ac"}),
        ("MODEL", "inception-checkpoint", "Apache 2.0", {INCEPTION: "1eec4b24ebfe94f414fe318734220606"}),
        ("MODEL", "clip-checkpoint", "MIT", clip),
    ]
    return [Source(place, files, Hosted(f"stable-diffusion-{name}", licence)) for place, name, licence, files in lists]


SOURCES = sources
