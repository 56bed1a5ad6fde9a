"""Write final weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor


def save_weights(folder: Path, tensors: Mapping[str, Tensor], config: Mapping[str, Any], prefix: str = "") -> None:
    """`<prefix>model.safetensors` and `<prefix>config.json`, the names that Hugging Face libraries look for."""
    folder.mkdir(parents=True, exist_ok=True)
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, folder / f"{prefix}model.safetensors", metadata={"format": "pt"})
    (folder / f"{prefix}config.json").write_text(json.dumps(config, indent=2) + "\n")
