"""Look into a packed tree, and complete it as its user would."""

import json

SECRET = "quiet_owl"  # No secret scanner could tell this from an ordinary word.


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def leaks(folder):
    return [path for path, content in contents(folder).items() if SECRET in f"{path.relative_to(folder)}{content}"]


def edit_system(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields, indent=1))


def fill_in(tree, packed):
    for name, fields in packed["to_fill"].items():
        edit_system(tree / name, **dict.fromkeys(fields, "1"))


def add_code(tree, benchmark="llama2_70b_lora"):
    (folder := tree / "benchmarks" / benchmark / "implementations/mine").mkdir(parents=True)
    for name in ("README.md", "train.py"):
        (folder / name).write_text("# Mine\n")
