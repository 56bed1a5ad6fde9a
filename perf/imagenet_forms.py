"""Compare reading ImageNet's tars and RecordIO in place with reading class folders, and time their indexes."""

import argparse
import io
import os
import struct
import tarfile
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from mlperf_train.benchmarks.resnet.data import find_images
from mlperf_train.data.split import Reader

CLASSES = [f"n{number:08}" for number in range(100)]
IMAGE = bytes(range(256)) * 430  # ImageNet's mean size. Nothing is decoded, since that is the same for every form.
IMAGENET = 1_281_167


def write_tar(path: Path, files: dict[str, bytes]) -> None:
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_forms(root: Path, per_class: int) -> list[Path]:
    folders, tars, recordio = forms = [root / name for name in ("class folders", "tars", "RecordIO")]
    for folder in forms:
        folder.mkdir()
    with tarfile.open(tars / "ILSVRC2012_img_train.tar", "w", format=tarfile.GNU_FORMAT) as outer:
        for wnid in CLASSES:
            write_tar(root / "class.tar", {f"{wnid}_{number}.JPEG": IMAGE for number in range(per_class)})
            outer.add(root / "class.tar", f"{wnid}.tar")
    validation = {f"ILSVRC2012_val_{number + 1:08}.JPEG": IMAGE for number in range(len(CLASSES))}
    write_tar(tars / "ILSVRC2012_img_val.tar", validation)
    (tars / "synset_labels.txt").write_text("\n".join(CLASSES))
    for split, count in {"train": per_class, "val": 1}.items():
        with (recordio / f"{split}.rec").open("wb") as records:
            for label, wnid in enumerate(CLASSES):
                (folder := folders / split / wnid).mkdir(parents=True)
                for number in range(count):
                    (folder / f"{number}.JPEG").write_bytes(IMAGE)
                    records.write(struct.pack("<IIIfQQ", 0xCED7230A, 24 + len(IMAGE), 0, label, 0, 0) + IMAGE)
    return forms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-class", type=int, default=100, help="each image takes 330 kB of disk")
    per_class = parser.parse_args().per_class
    with TemporaryDirectory() as scratch:
        os.environ["MLPERF_TRAIN_CACHE"] = scratch
        forms = write_forms(Path(scratch), per_class)
        find_images(forms[0])  # The first call also loads Pillow's plug-ins.
        print("CPU time of one process, with the files in the page cache; the finding is scaled to ImageNet's size")
        rates = []
        for form in forms:
            finding = []
            for _ in ("builds the index", "reads the cached index"):
                began = time.process_time()
                train = find_images(form)[0]
                finding.append((time.process_time() - began) * IMAGENET / len(train))
            batches = np.array_split(np.random.default_rng(0).permutation(3 * len(train)) % len(train), 500)
            reader, began = Reader(train), time.process_time()
            rates.append(sum(len(reader.read(batch)) for batch in batches) / (time.process_time() - began))
            print(f"  {form.name:14} found in {finding[0]:4.0f} s, then {finding[1]:3.0f} s;", end=" ")
            print(f"{rates[-1]:7,.0f} shuffled reads/s ({rates[-1] / rates[0]:.2f}x)")


if __name__ == "__main__":
    main()
