"""Small files under the names of the official ones, for a mirror to serve."""

import hashlib
import random
import shutil
from pathlib import Path

from tests.support.helpers import TENSORFLOW

TRAIN, VALIDATION = "c4-train.en_6_text_document", "c4-validation-91205-samples.en_text_document"


def md5(content):
    return hashlib.md5(content).hexdigest()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def publish_c4(mirror, folder):
    """Serve the token files in `folder`, and return their contents by their official names."""
    names = {"train": TRAIN, "validation": VALIDATION}
    files = {names[path.stem] + path.suffix: path.read_bytes() for path in folder.iterdir()}
    mirror.publish("llama-3-1-8b-preprocessed-c4-dataset", files | {"LICENSE.txt": b"terms"})
    return files


def publish_bert(mirror, scratch):
    """Serve a small text and a checkpoint that TensorFlow wrote, under the names that MLCommons hosts."""
    rng, words = random.Random(0), [f"word{number}" for number in range(35)]

    def text():
        lines = (" ".join(rng.choices(words, k=rng.randint(2, 5))) + "\n" * (1 + (n % 6 == 5)) for n in range(120))
        return "".join(lines).encode()

    texts = {name: text() for name in ("part-00000-of-00002", "part-00001-of-00002", "eval.txt")}
    write(scratch / "results4", texts)
    archive = Path(shutil.make_archive(scratch / "text", "gztar", scratch, "results4")).read_bytes()
    listing = "".join(f"{md5(content)}  {name}\n" for name, content in texts.items()).encode()
    files = {"results_text.tar.gz": archive, "bert_reference_results_text_md5.txt": listing}
    mirror.publish("bert-preprocessed-wikipedia-dataset", files)
    names = {
        "bert_config.json": "bert_config.json",
        "tf1_ckpt/model.ckpt-28252.index": "model.ckpt-7.index",
        "tf1_ckpt/model.ckpt-28252-003.data-00000-of-00001": "model.ckpt-7.data-00000-of-00001",
    }
    files = {name: (TENSORFLOW / "checkpoint" / ours).read_bytes() for name, ours in names.items()}
    vocabulary = "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, ""]).encode()
    mirror.publish("bert-input-files", files | {"vocab.txt": vocabulary})
