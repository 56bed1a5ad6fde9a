"""Where each parameter of our fused, and perhaps split, Llama lies in the tensors of a Hugging Face checkpoint."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from mlperf_train.benchmarks.llm.model import Block, Linear, Llama
from mlperf_train.weights.checkpoint import Part, Shapes

QKV = ("q_proj", "k_proj", "v_proj")


class Window(NamedTuple):
    name: str
    rows: range
    columns: range | None  # None for a vector.


class ParameterSlices(NamedTuple):
    """A parameter is its windows, one below the other."""

    parameter: Tensor
    windows: list[Window]
    split: bool  # Whether the tensor-parallel ranks hold different windows.

    def parts(self) -> Iterator[Part]:
        """Views into the rows that this rank holds, which under FSDP are not all."""
        held, first = local(self.parameter.detach()), -_first_row(self.parameter)
        for name, rows, columns in self.windows:
            start, stop = max(first, 0), min(first + len(rows), len(held))
            if start < stop:
                index = [slice(rows.start + start - first, rows.start + stop - first)]
                index += [slice(columns.start, columns.stop)] if columns else []
                yield Part(name, tuple(index), held[start:stop])
            first += len(rows)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def place(model: Llama, fused_qkv: bool = False) -> list[ParameterSlices]:
    """`fused_qkv` is for a checkpoint with one qkv_proj matrix, as MLCommons' is."""
    shape, tp = model.shape, model.share.tp
    ends = {"model.embed_tokens": model.embedding, "model.norm": model.norm, "lm_head": model.head}
    placed = [_whole(module.weight, f"{name}.weight") for name, module in ends.items() if module]
    sizes = shape.qkv_sizes
    for index, block in zip(model.layers, model.blocks, strict=True):
        assert isinstance(block, Block)
        layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
        separate = [(f"{attention}.{name}", tp.part(size)) for name, size in zip(QKV, sizes, strict=True)]
        fused = [(f"{attention}.qkv_proj", tp.part(size, sum(sizes[:at]))) for at, size in enumerate(sizes)]
        gate_up = [(f"{layer}.mlp.{name}_proj", tp.part(shape.intermediate)) for name in ("gate", "up")]
        placed += [
            _whole(block.attention_norm.weight, f"{layer}.input_layernorm.weight"),
            _whole(block.mlp_norm.weight, f"{layer}.post_attention_layernorm.weight"),
            _by_rows(block.qkv.weight, fused if fused_qkv else separate, "weight"),
            _by_rows(block.gate_up.weight, gate_up, "weight"),
            _by_columns(block.attention_output.weight, f"{attention}.o_proj.weight", tp.part(sizes[0])),
            _by_columns(block.down.weight, f"{layer}.mlp.down_proj.weight", tp.part(shape.intermediate)),
            *_adapters(block.qkv, block.attention_output, attention, separate, tp.part(sizes[0])),
        ]
    return placed


def whole_shapes(placed: Iterable[ParameterSlices]) -> Shapes:
    """For a model that is not split."""
    windows = (window for each in placed for window in each.windows)
    return {name: (rows.stop, columns.stop) if columns else (rows.stop,) for name, rows, columns in windows}


def _adapters(
    qkv: Linear, output: Linear, prefix: str, rows: list[tuple[str, range]], columns: range
) -> list[ParameterSlices]:
    if qkv.lora_a is None or qkv.lora_b is None or output.lora_a is None or output.lora_b is None:
        return []
    return [
        _whole(qkv.lora_a, f"{prefix}.qkv_proj.lora_A.weight"),
        _by_rows(qkv.lora_b, rows, "lora_B.weight"),
        _by_columns(output.lora_a, f"{prefix}.o_proj.lora_A.weight", columns),
        _whole(output.lora_b, f"{prefix}.o_proj.lora_B.weight"),
    ]


def _whole(parameter: Tensor, name: str) -> ParameterSlices:
    columns = range(parameter.shape[1]) if parameter.ndim > 1 else None
    return ParameterSlices(parameter, [Window(name, range(len(parameter)), columns)], split=False)


def _by_rows(parameter: Tensor, rows: list[tuple[str, range]], suffix: str) -> ParameterSlices:
    return ParameterSlices(
        parameter, [Window(f"{name}.{suffix}", own, range(parameter.shape[1])) for name, own in rows], True
    )


def _by_columns(parameter: Tensor, name: str, columns: range) -> ParameterSlices:
    return ParameterSlices(parameter, [Window(name, range(len(parameter)), columns)], split=True)


def _first_row(parameter: Tensor) -> int:
    if not isinstance(parameter, DTensor):
        return 0
    mesh = parameter.device_mesh  # Its last axis shards the rows, as `torch.chunk` would.
    return mesh.get_local_rank(mesh.ndim - 1) * -(-len(parameter) // mesh.size(mesh.ndim - 1))
