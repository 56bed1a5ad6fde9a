"""The same training step from torchvision, transformers and peft.

torch has no LARS or LAMB, so the peers get its fused SGD and AdamW, which do less work. Their batches are already on
the device and normalised, while ours are copied in every step.
"""

from collections.abc import Callable
from itertools import cycle

import peft
import torch
import torch.nn.functional as F
import torchvision
import transformers
from cases import BATCHES, Case, half_filled_samples


def build_step(case: Case, device: str, variant: str) -> tuple[Callable[[], torch.Tensor], None]:
    torch.backends.cudnn.benchmark = True
    with torch.device(device):
        builders = {"resnet": _resnet, "bert": _bert, "llama_lora": _llama_lora, "llama31": _llama31}
        builders |= {"bridgetower": _bridgetower, "retinanet": _retinanet, "stable_diffusion": _stable_diffusion}
        model, regions, loss_of, batches, clip_norm = builders[case.benchmark](case, device, variant)
    if "compiled" in variant:
        for region in regions:
            region.compile()
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    if case.benchmark == "resnet":
        optimizer = torch.optim.SGD(trained, 1e-4, momentum=0.9, weight_decay=5e-5, fused=True)
    else:
        optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    stream, micro_batches = cycle(batches), case.peer_micro_batches

    def step() -> torch.Tensor:
        for _ in range(micro_batches):
            with torch.autocast(device, torch.bfloat16, enabled="bf16" in variant):
                loss = loss_of(next(stream)) / micro_batches
            loss.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(trained, clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, None


def _resnet(case: Case, device: str, variant: str) -> tuple:
    layout = torch.channels_last if device == "cuda" or "channels-last" in variant else torch.contiguous_format
    model = torchvision.models.resnet50().to(memory_format=layout)
    batches = [
        (torch.randn(case.batch, 3, 224, 224).contiguous(memory_format=layout), torch.randint(1000, (case.batch,)))
        for _ in range(BATCHES)
    ]
    return model, [model], lambda batch: F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1), batches, None


def _retinanet(case: Case, device: str, variant: str) -> tuple:
    """Images have eight boxes, as ours do. Only the convolutions compile, since the loss's shapes vary."""
    last_levels = torchvision.ops.feature_pyramid_network.LastLevelP6P7(256, 256)
    backbone = torchvision.models.detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnext50_32x4d", weights=None, returned_layers=[2, 3, 4], extra_blocks=last_levels
    )
    model = torchvision.models.detection.RetinaNet(backbone, 264, fixed_size=(800, 800))
    model.to(memory_format=torch.channels_last)

    def target() -> dict[str, torch.Tensor]:
        starts, sides = torch.rand(2, 8, 2) * 396
        return {"boxes": torch.cat([starts, starts + sides + 8], 1), "labels": torch.randint(264, (8,))}

    size = case.peer_batch
    batches = [(list(torch.rand(size, 3, 800, 800)), [target() for _ in range(size)]) for _ in range(BATCHES)]
    return model, [model.backbone, model.head], lambda batch: sum(model(*batch).values()), batches, None


def _bert(case: Case, device: str, variant: str) -> tuple:
    shape = case.shape
    config = transformers.BertConfig(
        vocab_size=shape.vocabulary,
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        intermediate_size=shape.intermediate,
        hidden_act="gelu_pytorch_tanh",
        attn_implementation="sdpa",
    )
    model = transformers.BertForPreTraining(config)
    batches = [_padded(case, half_filled_samples(case, seed)) for seed in range(BATCHES)]
    return model, [*model.bert.encoder.layer, model.cls], lambda batch: model(**batch).loss, batches, 1.0


def _padded(case: Case, samples: list[dict]) -> dict[str, torch.Tensor]:
    tokens, segments, mask, labels = torch.zeros(4, case.peer_batch, case.length, dtype=torch.long)
    labels -= 100
    for row, sample in enumerate(samples):
        length = len(sample["tokens"])
        tokens[row, :length], segments[row, :length] = torch.tensor(sample["tokens"]), torch.tensor(sample["segments"])
        mask[row, :length] = 1
        labels[row, sample["masked"]] = torch.tensor(sample["labels"])
    inputs = {"input_ids": tokens, "token_type_ids": segments, "attention_mask": mask, "labels": labels}
    return inputs | {"next_sentence_label": torch.zeros(case.peer_batch, dtype=torch.long)}


def _bridgetower(case: Case, device: str, variant: str) -> tuple:
    shape = case.shape
    width = {"hidden_size": shape.hidden, "num_attention_heads": shape.heads}
    vision = {"hidden_size": shape.vision_hidden, "image_size": shape.image_size, "patch_size": shape.patch_size}
    config = transformers.BridgeTowerConfig(
        text_config=width | {"num_hidden_layers": shape.layers, "intermediate_size": shape.intermediate},
        vision_config=vision | {"num_hidden_layers": shape.layers},
        num_hidden_layers=shape.cross_layers,
        contrastive_hidden_size=shape.contrastive,
        logit_scale_init_value=shape.start_scale,
        **width,
    )
    model = transformers.BridgeTowerForContrastiveLearning(config)
    batches = [
        {
            "input_ids": torch.randint(2, shape.vocabulary, (case.batch, case.length)),
            "attention_mask": (torch.arange(case.length) <= torch.randint(case.length, (case.batch, 1))).long(),
            "pixel_values": torch.randn(case.batch, 3, shape.image_size, shape.image_size),
        }
        for _ in range(BATCHES)
    ]
    return model, [], lambda batch: model(**batch, return_loss=True).loss, batches, 1.0


def _llama_lora(case: Case, device: str, variant: str) -> tuple:
    base, batches = _llama(case, torch.bfloat16 if "bf16" in variant else torch.float32)
    adapted = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=0.1, target_modules=adapted))
    return model, list(base.model.layers), lambda tokens: model(input_ids=tokens, labels=tokens).loss, batches, 0.3


def _llama31(case: Case, device: str, variant: str) -> tuple:
    model, batches = _llama(case, torch.float32)
    return model, list(model.model.layers), lambda tokens: model(input_ids=tokens, labels=tokens).loss, batches, 1.0


def _llama(case: Case, dtype: torch.dtype) -> tuple:
    shape = case.shape
    config = transformers.LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.intermediate,
        vocab_size=shape.vocabulary,
        max_position_embeddings=case.length,
        tie_word_embeddings=shape.tied_head,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
    return model, [torch.randint(shape.vocabulary, (1, case.length)) for _ in range(BATCHES)]


def _stable_diffusion(case: Case, device: str, variant: str) -> tuple:
    from stock_diffusion import build  # Only this case needs diffusers.

    return build(case, device, variant)
