"""Time the parts of RetinaNet's evaluation: the detections on a GPU, if there is one, and mAP.

The detections are random, and as many as the official set can have. Plain faster-coco-eval gets a sample of them.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch
from faster_coco_eval import COCO, COCOeval_faster

from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.retinanet.annotations import BOX
from mlperf_train.benchmarks.retinanet.metric import average_precisions
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.config.load import load_config
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.host.worker import Worker
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World

IMAGES, CLASSES, BOXES, DETECTIONS, SAMPLE = 24_781, 264, 7, 300, 500


def made_up(images: int) -> tuple[np.ndarray, np.ndarray]:
    """The classes' sizes follow Zipf's law. Half of the detections lie near a box, and have its class."""
    rng, weights = np.random.default_rng(0), 1 / np.arange(3, CLASSES + 3)
    truth = np.zeros((images, BOXES), BOX)
    truth["image"], truth["bbox"] = np.arange(images)[:, None], rng.uniform(20, 400, (images, BOXES, 4))
    truth["label"] = rng.choice(CLASSES, (images, BOXES), p=weights / weights.sum())
    near = truth[:, rng.integers(BOXES, size=DETECTIONS)]
    table = np.zeros((images, DETECTIONS, 6), np.float32)
    table[..., :4] = near["bbox"] * rng.uniform(0.6, 1.4, (images, DETECTIONS, 4))
    table[..., 2:4] += table[..., :2]
    table[..., 4] = near["label"]
    table[:, ::2, 4] = rng.choice(CLASSES, (images, DETECTIONS // 2), p=weights / weights.sum())
    table[..., 5] = -np.sort(-rng.uniform(0.05, 1, (images, DETECTIONS)))
    return table, truth.ravel()


def plain(table: np.ndarray, truth: np.ndarray) -> float:
    boxes = [
        {"id": number, "image_id": image, "category_id": label, "bbox": box.tolist(), "area": box[2] * box[3]}
        for number, (image, label, box, _) in enumerate(truth.tolist(), 1)
    ]
    ids = {"images": range(len(table)), "categories": range(CLASSES)}
    coco = COCO({"annotations": boxes} | {name: [{"id": each} for each in numbers] for name, numbers in ids.items()})
    results = [
        {"image_id": image, "category_id": int(label), "bbox": [left, top, right - left, bottom - top], "score": score}
        for image, rows in enumerate(table.tolist())
        for left, top, right, bottom, label, score in rows
    ]
    evaluation = COCOeval_faster(coco, coco.loadRes(results), "bbox", print_function=lambda *_: None)
    evaluation.run()
    return evaluation.stats[0]


def time_detections() -> None:
    settings = load_config("retinanet/DGXH100").settings.on_one_device()
    backend, benchmark = open_backend(settings, Placement()), synthetic_benchmark(settings, 1)[0]
    stepper, size = build_stepper(benchmark, backend, World(), Mesh()), benchmark.batching.evaluation
    batch = next(benchmark.warm_up_batches(size, torch.Generator(), training=False))
    batch = {name: each.pin_memory() for name, each in (batch | {"real": torch.ones(size, dtype=torch.bool)}).items()}
    stepper.evaluate(iter([batch] * 2))
    began = time.perf_counter()
    stepper.evaluate(iter([batch] * 50))
    print(f"detections on {backend.describe()}: {50 * size / (time.perf_counter() - began):.0f} images/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 72], help="time rank 0's share of this many")
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        time_detections()
    sample, seconds = made_up(SAMPLE), []
    for name, score in {"ours": lambda *both: np.mean(average_precisions(*both)), "plain": plain}.items():
        began, value = time.process_time(), score(*sample)
        seconds.append(time.process_time() - began)
        print(f"{name}: mAP {value:.9f} of {SAMPLE} images in {seconds[-1]:.2f} s")
    print(f"ours is {seconds[1] / seconds[0]:.1f}x as fast")
    whole = made_up(IMAGES)
    with Worker("the worker") as worker:
        for ranks in arguments.ranks:
            began = time.perf_counter()
            worker.start(partial(average_precisions, *whole, 0, ranks))
            paused = time.perf_counter() - began
            worker.result()
            times = f"training pauses for {paused:.2f} s, and the result takes {time.perf_counter() - began:.1f} s"
            print(f"{IMAGES * DETECTIONS:,} detections on {ranks} ranks: {times}")


if __name__ == "__main__":
    main()
