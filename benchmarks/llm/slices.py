"""Map the parameters of our fused, and perhaps sharded, Llama to the tensors of a Hugging Face checkpoint."""

from torch import Tensor, nn

from mlperf_train.benchmarks.llm.model import Block, Llama
from mlperf_train.weights.slices import ParameterSlices, Slice

QKV = ("q_proj", "k_proj", "v_proj")


def model_slices(model: Llama, fused_qkv: bool = False) -> list[ParameterSlices]:
    """Set `fused_qkv` for a checkpoint that has one qkv_proj matrix, as MLCommons' does."""
    modules = filter(None, (model.embedding, model.norm, model.head, *model.blocks))
    return [each for module in modules for each in module_slices(model, module, fused_qkv)]


def module_slices(model: Llama, module: nn.Module, fused_qkv: bool) -> list[ParameterSlices]:
    """`module` is the model's embedding, its final norm, its head or one of its blocks."""
    if isinstance(module, Block):
        return _block_slices(module, model.layers[list(model.blocks).index(module)], fused_qkv)
    names = {model.embedding: "model.embed_tokens", model.norm: "model.norm", model.head: "lm_head"}
    weight, name = module.get_parameter("weight"), names[module]  # type: ignore[index]
    if model.splits_words and module is not model.norm:
        return [_by_rows(weight, [(name, model.words)], "weight")]
    return [_whole(weight, f"{name}.weight")]


def _block_slices(block: Block, index: int, fused_qkv: bool) -> list[ParameterSlices]:
    sizes, tp, qkv, output = block.shape.qkv_sizes, block.shard.tp, block.qkv, block.attention_output
    layer, attention = f"model.layers.{index}", f"model.layers.{index}.self_attn"
    heads, features = tp.part(sizes[0]), tp.part(block.shape.intermediate)
    separate = [(f"{attention}.{name}", tp.part(size)) for name, size in zip(QKV, sizes, strict=True)]
    fused = [(f"{attention}.qkv_proj", tp.part(size, sum(sizes[:at]))) for at, size in enumerate(sizes)]
    base = [
        _whole(block.attention_norm.weight, f"{layer}.input_layernorm.weight"),
        _whole(block.mlp_norm.weight, f"{layer}.post_attention_layernorm.weight"),
        _by_rows(qkv.weight, fused if fused_qkv else separate, "weight"),
        _by_rows(block.gate_up.weight, [(f"{layer}.mlp.{name}_proj", features) for name in ("gate", "up")], "weight"),
        _by_columns(output.weight, f"{attention}.o_proj.weight", heads),
        _by_columns(block.down.weight, f"{layer}.mlp.down_proj.weight", features),
    ]
    if qkv.lora_a is None or qkv.lora_b is None or output.lora_a is None or output.lora_b is None:
        return base
    return [
        *base,
        _whole(qkv.lora_a, f"{attention}.qkv_proj.lora_A.weight"),
        _by_rows(qkv.lora_b, separate, "lora_B.weight"),
        _by_columns(output.lora_a, f"{attention}.o_proj.lora_A.weight", heads),
        _whole(output.lora_b, f"{attention}.o_proj.lora_B.weight"),
    ]


def _whole(parameter: Tensor, name: str) -> ParameterSlices:
    columns = range(parameter.shape[1]) if parameter.ndim > 1 else None
    return ParameterSlices(parameter, [Slice(name, range(len(parameter)), columns)], split=False)


def _by_rows(parameter: Tensor, rows: list[tuple[str, range]], suffix: str) -> ParameterSlices:
    slices = [Slice(f"{name}.{suffix}", own, range(parameter.shape[1])) for name, own in rows]
    return ParameterSlices(parameter, slices, split=True)


def _by_columns(parameter: Tensor, name: str, columns: range) -> ParameterSlices:
    return ParameterSlices(parameter, [Slice(name, range(len(parameter)), columns)], split=True)
