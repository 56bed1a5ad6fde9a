"""Write final weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mlperf_train.errors import first_line


def save_weights(folder: Path, tensors: Mapping[str, Tensor], config: Mapping[str, Any], prefix: str = "") -> None:
    """Write `<prefix>model.safetensors` and `<prefix>config.json`, the names that Hugging Face libraries expect."""
    folder.mkdir(parents=True, exist_ok=True)
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_tensors(folder / f"{prefix}model.safetensors", copies)
    (folder / f"{prefix}config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write a safetensors file that follows the umask, and raise OSError on failure. The library does neither."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(first_line(error).rpartition("I/O error: ")[2]) from error
    if path.stat().st_mode != mode:
        path.chmod(mode)
