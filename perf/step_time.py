"""Compare `plan`'s step time with the published MLPerf entries that the shipped configs follow. It needs no GPU."""

from statistics import median

from mlperf_train.commands.plan.assumed import Assumed
from mlperf_train.commands.plan.devices import target_device
from mlperf_train.commands.plan.precision import planned_precision
from mlperf_train.commands.plan.step_time import step_time
from mlperf_train.config.load import load_config
from mlperf_train.score.published.table import all_entries, read_table

# A config, the round of its entries, and the changes that give it their precision.
CASES = [
    ("bert/DGXH100", "v4.0"),
    *((f"bert/{system}", "v5.0") for system in ("DGXB200", "GB200x8", "GB200x64", "GB200x512")),
    ("llama_lora/DGXH100", "v4.0"),
    ("llama_lora/DGXB200", "v5.0"),
    *((f"llama_lora/{system}", "v5.1") for system in ("GB200x8", "GB200x72", "GB200x512")),
    ("llama31/DGXB200_8b", "v5.1", "FP4=1"),
    *((f"llama31/{system}_8b", "v5.1") for system in ("GB200x8", "GB200x72", "GB200x512")),
    ("llama31/GB200x512_405b", "v5.1", "FP4=1"),
]


def compare(name: str, round_name: str, *changes: str) -> tuple[float, float]:
    """Return the estimate, and the median of the entries with the same GPUs and global batch, in seconds."""
    settings = load_config(name, None, changes).settings
    layout, device = settings.layout(settings.dgxnnodes * settings.dgxngpu), target_device(settings, None, None)
    benchmark = Assumed(settings, layout.dp).benchmark
    batch = benchmark.batching.global_size
    wanted = settings.facts.official_name, round_name, device.name, layout.world_size, batch
    published = [
        batch / entry.samples_per_second
        for entry in all_entries(read_table())
        if (entry.benchmark, entry.round, entry.accelerator, entry.accelerators, entry.global_batch_size) == wanted
        and entry.samples_per_second
    ]
    return sum(step_time(benchmark, layout, planned_precision(settings, device), device.name)), median(published)


def main() -> None:
    print(f"{'':<24}{'plan, s':>9}{'published':>11}{'ratio':>7}")
    for case in CASES:
        ours, theirs = compare(*case)
        print(f"{case[0]:<24}{ours:>9.3f}{theirs:>11.3f}{ours / theirs:>7.2f}")


if __name__ == "__main__":
    main()
