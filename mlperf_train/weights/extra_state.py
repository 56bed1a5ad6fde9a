"""What modules keep beside their parameters and buffers, through `get_extra_state` and `set_extra_state`."""

from typing import Any

from torch import nn


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def extra_states(model: nn.Module) -> dict[str, Any]:
    """Return those entries of the state dict. Unlike `state_dict`, this involves no sharded weight."""
    return {
        f"{name}._extra_state".removeprefix("."): module.get_extra_state()
        for name, module in model.named_modules(remove_duplicate=False)
        if has_extra_state(module)
    }
