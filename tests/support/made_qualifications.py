"""Made-up results of `qualify`, for the tests of what shows them."""

import random

from mlperf_train.score.qualification.result import (
    Figure,
    Finding,
    Link,
    Node,
    Qualification,
    Scaling,
    Stage,
    Threshold,
)

RATES = {"bf16 matmul": ("TFLOP/s", 700), "fp8 matmul": ("TFLOP/s", 1300), "memory bandwidth": ("GB/s", 3000)}


def healthy(nodes, started="2026-03-01T10:00:00+00:00", speed=1.0):
    """Nodes of eight devices, whose figures lie within 2% of each other. Storage and soak did not run."""
    rng, names = random.Random(nodes), [f"gpu{at:03}" for at in range(nodes)]

    def near(value):
        return value * rng.uniform(0.99, 1.01)

    stages = [Stage(name, "passed", 42.0) for name in ("inventory", "compute", "correctness", "network", "training")]
    stages.insert(4, Stage("storage", "skipped", note="DATADIR is not set"))
    result = Qualification(True, [*stages, Stage("soak", "skipped", note="--minutes was not given")], [], "DGXH100")
    result.started, result.seconds = started, 1130.0
    for at, name in enumerate(names):
        devices = [{"name": "H100", "power limit": 700} for _ in range(8)]
        result.nodes.append(
            Node(name, "passed", {"driver": "570.86", "versions": {"nccl": "2.27"}, "devices": devices})
        )
        for figure, (unit, rate) in RATES.items():
            result.figures += [Figure("compute", figure, unit, near(rate * speed), name, 8 * at + i) for i in range(8)]
        result.figures.append(Figure("network", "all-reduce latency", "µs", near(20), name, higher_is_better=False))
        result.links.append(Link(name, name, near(470), near(20)))
        partners = {at ^ 1, at ^ (nodes // 2)}
        result.links += [Link(name, names[other], near(180), near(35)) for other in partners if at < other < nodes]
    result.figures.append(Figure("network", "all-reduce across all nodes", "GB/s", 170))
    for config, rate in (("llama31/DGXH100_8b", 9.5), ("resnet/DGXH100", 24000), ("bert/DGXH100", 5200)):
        for size in sorted({1, min(nodes, 16), nodes}):
            efficiency = size**-0.03
            total = rate * size * efficiency
            result.scaling.append(Scaling(config, size, 8 * size, total, efficiency, 1e5 / total, 1.3 * total))
    result.thresholds = [Threshold("slow device", "90% of the median", "Healthy devices differ by a few percent.")]
    return result


def faulty(nodes, **more):
    """gpu001 has a slow rank and an old driver, gpu002 has slow links, and the last node hung."""
    result = healthy(nodes, **more)
    slow, linked, hung = result.nodes[1], result.nodes[2], result.nodes[-1]
    result.passed, result.exclude = False, "gpu[001-003]" if nodes == 4 else f"gpu[001-002,{nodes - 1:03}]"
    slow.status, linked.status, hung.status, hung.inventory = "failed", "failed", "lost", {}
    slow.inventory["driver"], slow.inventory["devices"][3]["power limit"] = "550.54", 400
    next(each for each in result.figures if each.rank == 11).value = 420.0
    for link in result.links:
        if linked.name in (link.a, link.b) and link.a != link.b:
            link.bus_gb_per_second = 45.0
    result.findings = [
        Finding("warning", "inventory", slow.name, None, "its driver differs", "570.86", "550.54"),
        Finding("error", "compute", slow.name, 11, "bf16 matmul is slow, in TFLOP/s", 700.0, 420.0),
        Finding("error", "network", linked.name, None, "it is slow with every partner, in GB/s", 180.0, 45.0),
        Finding("error", "training", hung.name, None, "it did not answer for 120 s"),
        Finding(
            "note", "network", None, None, "without an outside reference, a network that is slow everywhere passes"
        ),
    ]
    for stage in result.stages:
        stage.status = "failed" if stage.name in ("compute", "network", "training") else stage.status
    return result
