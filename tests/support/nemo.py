"""Write a transformers Llama as NeMo does, with torch's own distributed checkpoint writer."""

import json
import warnings
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
import yaml
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

LAYER = "module.decoder.layers"
_ROPE = {"rope_type": "llama3", "rope_theta": 500_000.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA31 = {"rope_parameters": _ROPE | {"original_max_position_embeddings": 8192}, "max_position_embeddings": 1 << 17}


def megatron_tensors(stock, padding=0):
    """Return each whole tensor, and the axis along which tensor parallelism splits it."""
    layers, groups = stock.model.layers, stock.config.num_key_value_heads

    def stacked(name):
        return torch.stack([layer.get_parameter(f"{name}.weight") for layer in layers])

    def padded(weight):
        return torch.cat([weight, weight.new_ones(padding, weight.shape[1])])

    by_group = [stacked(f"self_attn.{name}_proj").unflatten(1, (groups, -1)) for name in "qkv"]
    tensors = {
        "module.embedding.word_embeddings.weight": (padded(stock.model.embed_tokens.weight), 0),
        "module.decoder.final_layernorm.weight": (stock.model.norm.weight, None),
        f"{LAYER}.self_attention.linear_qkv.weight": (torch.cat(by_group, 2).flatten(1, 2), 1),
        f"{LAYER}.self_attention.linear_qkv.layer_norm_weight": (stacked("input_layernorm"), None),
        f"{LAYER}.self_attention.linear_proj.weight": (stacked("self_attn.o_proj"), 2),
        f"{LAYER}.mlp.linear_fc1.weight": (torch.cat([stacked("mlp.gate_proj"), stacked("mlp.up_proj")], 1), 1),
        f"{LAYER}.mlp.linear_fc1.layer_norm_weight": (stacked("post_attention_layernorm"), None),
        f"{LAYER}.mlp.linear_fc2.weight": (stacked("mlp.down_proj"), 2),
        "optimizer.state.exp_avg.module.decoder.final_layernorm.weight": (stock.model.norm.weight, None),
    }
    if not stock.config.tie_word_embeddings:
        tensors["module.output_layer.weight"] = padded(stock.lm_head.weight), 0
    return {key: (tensor.detach(), axis) for key, (tensor, axis) in tensors.items()}


class ChunkPlanner(dcp.DefaultSavePlanner):
    """Saves each layer of a tensor, and each tensor-parallel part of that, as one chunk."""

    def __init__(self, tensors, tp, extra):
        super().__init__()
        self.extra, self.chunks = extra, {}
        for key, (tensor, axis) in tensors.items():
            parts = {0: len(tensor)} if key.startswith(LAYER) else {}
            parts |= {} if axis is None else {axis: tp * (2 if key.endswith("fc1.weight") else 1)}
            pieces = [((0,) * tensor.ndim, tensor)]
            for along, count in parts.items():
                step = -(-tensor.shape[along] // count)
                pieces = [
                    ((*corner[:along], number * step, *corner[along + 1 :]), part)
                    for corner, piece in pieces
                    for number, part in enumerate(piece.split(step, along))
                ]
            self.chunks |= {MetadataIndex(key, corner): (piece, tensor) for corner, piece in pieces}

    def create_local_plan(self):
        plan = super().create_local_plan()
        items = list(plan.items)
        for index, (piece, whole) in self.chunks.items():
            chunk, properties = ChunkStorageMetadata(index.offset, piece.shape), TensorProperties(piece.dtype)
            items.append(
                WriteItem(index, WriteItemType.SHARD, tensor_data=TensorWriteData(chunk, properties, whole.shape))
            )
        return replace(plan, items=items)

    def create_global_plan(self, plans):
        plans, metadata = super().create_global_plan(plans)
        metadata.mcore_data = self.extra
        return plans, metadata

    def resolve_data(self, item):
        return self.chunks[item.index][0] if item.index in self.chunks else super().resolve_data(item)


def _views(loader):
    """Megatron's writer once kept views as they were, and so stored all of their storage."""
    return ((loader.resolve_fun(item), item) for _, item in loader.items)


def write_nemo(stock, folder, tp=1, tensors=None, extra=None, **changes):
    planner = ChunkPlanner(tensors or megatron_tensors(stock), tp, extra)
    state = {f"{LAYER}.mlp.linear_fc1._extra_state/shard_0_2": "of Transformer Engine"}
    writer = dcp.FileSystemWriter(folder / "weights", thread_count=2, sync_files=False)
    with warnings.catch_warnings(), mock.patch.object(filesystem._SerialCpuLoader, "values", _views):
        warnings.simplefilter("ignore")
        dcp.save(state, storage_writer=writer, planner=planner, no_dist=True)
    (folder / "weights/metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    source, rope = stock.config, stock.config.rope_parameters
    kind = "Llama31Config" if rope["rope_type"] == "llama3" else "LlamaConfig"
    config = {
        "_target_": f"nemo.collections.llm.gpt.model.llama.{kind}",
        "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
        "params_dtype": {"_call_": False, "_target_": "torch.bfloat16"},
        "num_layers": source.num_hidden_layers,
        "hidden_size": source.hidden_size,
        "ffn_hidden_size": source.intermediate_size,
        "num_attention_heads": source.num_attention_heads,
        "num_query_groups": source.num_key_value_heads,
        "kv_channels": None,
        "layernorm_epsilon": source.rms_norm_eps,
        "rotary_base": rope["rope_theta"],
        "rotary_percent": 1.0,
        "share_embeddings_and_output_weights": source.tie_word_embeddings,
        "window_size": None,
    }
    (folder / "context").mkdir()
    model = {"_target_": "nemo.collections.llm.gpt.model.llama.LlamaModel", "config": config | changes}
    (folder / "context/model.yaml").write_text(yaml.safe_dump(model))
    return folder
