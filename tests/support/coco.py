"""Small data sets in COCO's format, and torchvision's RetinaNet as the reference configures it."""

import json

import numpy as np
import torch
from PIL import Image

CATEGORIES = [{"id": 3, "name": "cat"}, {"id": 10, "name": "dog"}, {"id": 44, "name": "eel"}]
TINY_RETINANET = {"RESNEXT_DEPTH": 14, "RESNEXT_GROUPS": 2, "RESNEXT_STEM": 2, "PYRAMID_WIDTH": 8, "IMAGE_SIZE": 32}
TINY_RETINANET |= {"ANCHOR_SIZE": 8, "TRAINABLE_BACKBONE_LAYERS": 5, "BATCHSIZE": 8, "NUMEPOCHS": 2, "TARGET": 1}
TINY_RETINANET |= {"LR": 0.001, "WARMUP_EPOCHS": 0}


def write_pictures(folder, count, seed=0):
    """Write noisy images with zero to three coloured boxes, and return their COCO annotations."""
    rng, images, boxes = np.random.default_rng(seed), [], []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        pixels = rng.integers(0, 90, (40, 56, 3), np.uint8)
        for index in range((number + 1) % 4):
            (left, top), (width, height) = rng.integers(0, 18, 2).tolist(), rng.integers(8, 22, 2).tolist()
            pixels[top : top + height, left : left + width, index] = 255
            box = {"image_id": 100 + number, "category_id": CATEGORIES[index]["id"], "bbox": [left, top, width, height]}
            boxes.append({"id": len(boxes) + 1, **box, "area": width * height, "iscrowd": int(len(boxes) % 5 == 4)})
        Image.fromarray(pixels).save(folder / f"{number:02}.jpg", quality=95)
        images.append({"id": 100 + number, "file_name": f"{number:02}.jpg", "width": 56, "height": 40})
    return {"images": images, "annotations": boxes, "categories": CATEGORIES}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_coco(root, counts=(15, 5)):
    for seed, (split, count) in enumerate(zip(("train", "val"), counts, strict=True)):
        write_json(root / f"annotations/instances_{split}2017.json", write_pictures(root / f"{split}2017", count, seed))
    return root


def stock_retinanet(layers=(3, 4, 6, 3), groups=32, width=256, classes=264, size=800, anchor_size=32, trained=3):
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.backbone_utils import BackboneWithFPN, _resnet_fpn_extractor
    from torchvision.models.resnet import Bottleneck, ResNet
    from torchvision.ops import FrozenBatchNorm2d
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    body = ResNet(Bottleneck, layers, groups=groups, width_per_group=4, norm_layer=FrozenBatchNorm2d)
    _resnet_fpn_extractor(body, trained)  # This freezes the first layers.
    returned = {f"layer{number}": str(number) for number in (2, 3, 4)}
    backbone = BackboneWithFPN(body, returned, [512, 1024, 2048], width, LastLevelP6P7(width, width))
    sizes = [(x, int(x * 2 ** (1 / 3)), int(x * 2 ** (2 / 3))) for x in (anchor_size << level for level in range(5))]
    anchors = AnchorGenerator(sizes, [(0.5, 1.0, 2.0)] * 5) if anchor_size != 32 else None
    return RetinaNet(backbone, classes, anchor_generator=anchors, fixed_size=(size, size))


def write_backbone(path, layers=(1, 1, 1, 1), groups=2):
    """Write a classifier's weights as torchvision publishes them, with statistics that are not the initial ones."""
    from torchvision.models.resnet import Bottleneck, ResNet

    torch.manual_seed(0)
    state = ResNet(Bottleneck, layers, 10, groups=groups, width_per_group=4).state_dict()
    for name, tensor in state.items():
        if tensor.ndim == 1:
            tensor.uniform_(0.6, 1.2) if name.endswith(("weight", "var")) else tensor.normal_(std=0.1)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path, _use_new_zipfile_serialization=False)
    return path
