"""Write a few images in each form of ImageNet. They come from the class folders that MXNet packed into RecordIO."""

import io
import shutil
import tarfile

import numpy as np
from scipy.io import savemat

from tests.support.helpers import ROOT

MXNET = ROOT / "tests/support/fixtures/mxnet"
FOLDERS = MXNET / "folders"
CLASSES = sorted(path.name for path in (FOLDERS / "train").iterdir())
VALIDATION = sorted(FOLDERS.glob("val/*/*"), key=lambda path: path.name)
WNIDS = [path.parent.name for path in VALIDATION]
DEVKIT_ORDER = [CLASSES[2], CLASSES[0], CLASSES[1]]  # As in the real devkit, the ids are not the ranks.

TRAIN_TAR, VAL_TAR, DEVKIT = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar", "ILSVRC2012_devkit_t12.tar.gz"
GROUND_TRUTH = "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt"
META = "ILSVRC2012_devkit_t12/data/meta.mat"


def tar(files, mode="w", tar_format=tarfile.GNU_FORMAT):
    """Pack (name, content) pairs in reverse, since the published archives are not sorted."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode, format=tar_format) as archive:
        for name, content in reversed(list(files)):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def contents(paths):
    return {path.name: path.read_bytes() for path in sorted(paths)}


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def class_tars():
    return {f"{wnid}.tar": tar(contents((FOLDERS / "train" / wnid).iterdir()).items()) for wnid in CLASSES}


def class_folders(split):
    return {str(path.relative_to(FOLDERS)): path.read_bytes() for path in FOLDERS.glob(f"{split}/*/*")}


def lines(values):
    return "".join(f"{value}\n" for value in values).encode()


def devkit_files():
    """The real table's fields. Its last row is a parent in WordNet, and no class."""
    fields = "ILSVRC2012_ID WNID words gloss num_children children wordnet_height num_train_images".split()  # noqa: SIM905
    rows = [(number, wnid, "a, b", "c", 0, [], 0, 3) for number, wnid in enumerate(DEVKIT_ORDER, 1)]
    rows.append((4, "n00001740", "entity", "d", 3, [1, 2, 3], 1, 0))
    savemat(meta := io.BytesIO(), {"synsets": np.array(rows, [(field, object) for field in fields])[:, None]})
    return {GROUND_TRUTH: lines(DEVKIT_ORDER.index(wnid) + 1 for wnid in WNIDS), META: meta.getvalue()}


def solution():
    rows = [f"{path.stem},{path.parent.name} 1 2 3 4 {path.parent.name} 5 6 7 8 " for path in reversed(VALIDATION)]
    return lines(["ImageId,PredictionString", *rows])


def forms():
    """Return each form's files."""
    train, flat, devkit = (
        class_folders("train"),
        under("val", contents(VALIDATION)),
        tar(devkit_files().items(), "w:gz"),
    )
    tars = {TRAIN_TAR: tar(class_tars().items()), VAL_TAR: tar(contents(VALIDATION).items()), DEVKIT: devkit}
    synsets = {"imagenet_2012_validation_synset_labels.txt": lines(WNIDS)}
    kaggle = {"LOC_val_solution.csv": solution(), "LOC_synset_mapping.txt": lines(CLASSES)}
    kaggle |= {f"ILSVRC/Annotations/CLS-LOC/train/{wnid}/1.xml": b"<annotation/>" for wnid in CLASSES}
    kaggle |= {"ILSVRC/ImageSets/CLS-LOC/val.txt": lines(f"{path.stem} 1" for path in VALIDATION)}
    kaggle |= {"ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_00000001.JPEG": b"not used"}
    unfinished = dict([next(iter(sorted(train.items())))])
    return {
        "tars": tars,
        "tars in a wrapper": under("imagenet", tars | {"ILSVRC2012_img_train_t3.tar": b"another task"}),
        "tars in folders": {f"train/{TRAIN_TAR}": tars[TRAIN_TAR], f"val/{VAL_TAR}": tars[VAL_TAR]} | synsets,
        "a tar of folders": tars | {TRAIN_TAR: tar(train.items(), tar_format=tarfile.PAX_FORMAT)},
        "class tars": under("train", class_tars()) | class_folders("val"),
        "class tars half unpacked": under("train", class_tars()) | unfinished | flat | synsets,
        "folders and the validation tar": train | {VAL_TAR: tars[VAL_TAR], DEVKIT: devkit},
        "folders beside their tars": train | class_folders("val") | dict.fromkeys(tars, b"not read"),
        "flat with the devkit": train | flat | {DEVKIT: devkit},
        "flat with the unpacked devkit": train | flat | devkit_files(),
        "flat with synset labels": train | flat | synsets,
        "flat with Kaggle's list inside": train | flat | {"val/LOC_val_solution.csv": solution()},
        "flat with all three": train | flat | synsets | {DEVKIT: devkit, "LOC_val_solution.csv": solution()},
        "flat under the tar's name": train | under("ILSVRC2012_img_val/val", contents(VALIDATION)) | synsets,
        "Kaggle": kaggle | under("ILSVRC/Data/CLS-LOC", train | flat),
        "Kaggle sorted": kaggle | under("ILSVRC/Data/CLS-LOC", train | class_folders("val")),
        "RecordIO": contents((MXNET / "recordio").iterdir()),
    }


def write(root, files):
    """Write the files, but for those whose content is None."""
    shutil.rmtree(root, ignore_errors=True)
    for name, content in files.items():
        if content is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
    return root
