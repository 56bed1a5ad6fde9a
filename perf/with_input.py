"""Time `mlperf-train run` on one accelerator with each decoder, on generated photographs and random weights."""

import argparse
import io
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
from photograph_folders import held_out, write_class_folders

from mlperf_train import cli
from mlperf_train.benchmarks.bridgetower import text, weights
from mlperf_train.benchmarks.bridgetower.model import BridgeTowerShape
from mlperf_train.commands.bench.photographs import photographs
from mlperf_train.score import read_log


def bridgetower(folder: Path) -> dict[str, object]:
    """Write data for 50 steps. The first run unpacks the table inside its timed region."""
    model = weights.skeleton(BridgeTowerShape()).bfloat16().to_empty(device="cpu")
    model.randomize()
    weights.save(model.state_dict(), model.shape, 0.1, folder / "model")
    text.save_tokenizer(text.byte_tokenizer(), folder / "model")
    for part, images in {"train": photographs(2400), "validation": held_out(48)}.items():
        texts = [f"Cartoon {row}: two people look at a large bird that sits on a desk." for row in range(len(images))]
        table = pa.table({"image": images, "text": texts})
        pq.write_table(table, folder / f"{part}.parquet", row_group_size=100, use_dictionary=False, compression="none")
    return {"DATADIR": folder, "MODEL": folder / "model", "NUMEPOCHS": 1}


def resnet(folder: Path) -> dict[str, object]:
    """Write data for two blocks of 100 steps. The second block includes no start-up time."""
    schedule = {"NUMEPOCHS": 2, "WARMUP_EPOCHS": 0, "EVAL_OFFSET": 0, "EVAL_PERIOD": 1, "LR": 0.1, "TARGET": 1}
    return schedule | {"DATADIR": write_class_folders(folder, 40_000), "BATCHSIZE": 400, "GRADIENT_STEPS": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["bridgetower", "resnet"])
    parser.add_argument("--decoders", default="host,device", help="a run for each, in this order")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        os.environ["MLPERF_TRAIN_CACHE"] = f"{scratch}/cache"
        settings = {"bridgetower": bridgetower, "resnet": resnet}[arguments.benchmark](Path(scratch, "data"))
        changes = [*(f"{name}={value}" for name, value in settings.items()), *arguments.set]
        command = ["run", f"{arguments.benchmark}/H100x1", "--runs=1", *(f"--set={change}" for change in changes)]
        for number, decoder in enumerate(arguments.decoders.split(",")):
            with redirect_stdout(io.StringIO()):
                if cli.main([*command, f"--set=DECODER={decoder}", f"--logdir={scratch}/{number}"]) > 1:
                    sys.exit(2)
            log = read_log(Path(scratch, str(number), "result_0.txt"))
            last, workers = log.all("tracked_stats")[-1].value, log.value("data_loader")["workers"]
            rate = f"{last['throughput']:,.1f} samples/s in the last block, {last['data_wait']:.1%} of it waiting"
            print(f"{arguments.benchmark}, {decoder} decoder, {workers} workers: {rate}", flush=True)


if __name__ == "__main__":
    main()
