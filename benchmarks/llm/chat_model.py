"""Tell a chat or instruct model from the base model of the same shape, which is the one that the rules name."""

import os
import re
from pathlib import Path

from mlperf_train.benchmarks.llm.tokenizer import TOKENIZER_CONFIG
from mlperf_train.weights.checkpoint import Checkpoint, read_json

BASE_MODEL = "a base model"

_TUNED = re.compile("chat|instruct", re.IGNORECASE)
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_CONFIGS = (TOKENIZER_CONFIG, "generation_config.json", "config.json")
_END_OF_TURN = 128009  # Llama 3's <|eot_id|>, at which only the instruct models stop.
_NAMING_FOLDERS = 3  # The Hub's cache has the name in models--OWNER--NAME/snapshots/COMMIT.


def kind_of_model(model: str, checkpoint: Checkpoint | None) -> str:
    """`model` is the setting. The checkpoint has no files if `plan` only assumes it."""
    sign = "its name" if model and _named_as_tuned(model) else None
    if checkpoint and checkpoint.files:
        sign = sign or _sign_in(checkpoint.folder)
    return f"a chat or instruct model, by {sign}" if sign else BASE_MODEL


def _sign_in(folder: Path) -> str | None:
    if _named_as_tuned(str(folder)) or _named_as_tuned(os.path.realpath(folder)):
        return "its folder's name"
    for inner in (folder, folder / "context/nemo_tokenizer", folder / "context/artifacts"):
        if any((inner / name).exists() for name in _TEMPLATE_FILES):
            return "its chat template"
        for path in filter(Path.is_file, (inner / name for name in _CONFIGS)):
            config = read_json(path)
            if config.get("chat_template"):
                return "its chat template"
            if _named_as_tuned(str(config.get("_name_or_path", ""))):
                return f"the name in its {path.name}"
            if _END_OF_TURN in (ends if isinstance(ends := config.get("eos_token_id"), list) else [ends]):
                return f"the end-of-turn token in its {path.name}"
    return None


def _named_as_tuned(model: str) -> bool:
    """Look at the last name and at the nearest that says Llama. Folders above may be called anything."""
    names = Path(model).parts[::-1][:_NAMING_FOLDERS]
    return any(map(_TUNED.search, [*names[:1], *[name for name in names if "llama" in name.lower()][:1]]))
