"""Compare the model, its loss and its detections with torchvision's, which the reference copies."""

import math
import re
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou, sigmoid_focal_loss

from mlperf_train.backends.cpu.kernels import CpuKernels
from mlperf_train.backends.cuda.kernels import CudaKernels
from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.retinanet.anchors import Anchors, decode
from mlperf_train.benchmarks.retinanet.detections import Candidates, Suppression, best_detections
from mlperf_train.benchmarks.retinanet.estimator import _count
from mlperf_train.benchmarks.retinanet.model import RetinaNet
from mlperf_train.benchmarks.retinanet.shape import RetinaNetShape
from mlperf_train.ops.kernels import BACKGROUND, IGNORED, Kernels
from mlperf_train.parallel.placement import Placement
from tests.support.coco import stock_retinanet, write_backbone
from tests.support.helpers import ROOT, make_benchmark, make_stepper, read_all, relative_error


@pytest.fixture(scope="module")
def official():
    """Return torchvision's model with the official anchors, and those anchors."""
    stock = stock_retinanet((1, 1, 1, 1), 1, 8)
    levels = [torch.empty(1, 1, grid, grid) for grid in (100, 50, 25, 13, 7)]
    return stock, stock.anchor_generator(ImageList(torch.empty(1, 3, 800, 800), [(800, 800)]), levels)[0]


@pytest.fixture(scope="module")
def pretrained(tiny, tmp_path_factory):
    model = write_backbone(tmp_path_factory.mktemp("torch") / "hub/checkpoints/resnext_small.pth").parents[2]
    return tiny["retinanet"] | {"MODEL": model, "RESNEXT_STEM": 64, "TRAINABLE_BACKBONE_LAYERS": 3, "IMAGE_SIZE": 96}


def test_the_official_model_has_the_references_tensors_and_flops():
    with torch.device("meta"):
        ours, stock = RetinaNet(RetinaNetShape(), Kernels()), stock_retinanet()
    for model in (ours, stock):
        assert sum(each.numel() for each in model.parameters()) == 37_060_652
        assert sum(each.numel() for each in model.parameters() if each.requires_grad) == 36_849_004
    assert {n: t.shape for n, t in ours.state_dict().items()} == {n: t.shape for n, t in stock.state_dict().items()}
    assert _count(RetinaNetShape()).flops == pytest.approx(1.17e12, rel=0.01)


def test_the_pyramid_and_the_heads_start_as_torchvisions():
    torch.manual_seed(0)
    ours = RetinaNet(RetinaNetShape((1, 1, 1, 1), 1, classes=4), Kernels()).state_dict()
    for name, expected in stock_retinanet((1, 1, 1, 1), 1, classes=4).state_dict().items():
        if name.endswith("bias") and "body" not in name:
            assert torch.allclose(ours[name], expected), name
        elif "body" not in name:
            assert abs(ours[name].std() / expected.std() - 1) < 0.02, name
            assert abs(ours[name].max() / expected.max() - 1) < 0.3, name


def test_anchors_and_matches_are_torchvisions(official):
    """There are duplicates, boxes that tie for many anchors, more boxes than are matched at once, and padding."""
    (stock, corners), anchors, generator = official, Anchors(RetinaNetShape()), torch.Generator().manual_seed(0)
    assert torch.equal(anchors.corners, corners) and corners[0].tolist() == [-23, -11, 23, 11]
    starts = torch.rand(40, 2, generator=generator) * 700
    boxes = torch.cat([starts, (starts + 2 ** (torch.rand(40, 2, generator=generator) * 10)).clamp(max=800)], 1)
    boxes[:10], boxes[35] = boxes[:10].round(), torch.tensor([0, 0, 800, 800])
    boxes[[20, 38]] = boxes[3].clone()
    batch = torch.stack([F.pad(boxes, (0, 0, 0, 5)), torch.zeros(45, 4)])
    classes, offsets = anchors(batch, torch.arange(45).repeat(2, 1))
    expected = stock.proposal_matcher(box_iou(boxes, corners))
    assert torch.equal(classes[0], expected) and (expected == IGNORED).any()
    assert (classes[1] == BACKGROUND).all() and not offsets[1].any()
    found = expected >= 0
    wanted = stock.box_coder.encode_single(boxes[expected[found]], corners[found])
    assert torch.allclose(offsets[0, found], wanted, atol=1e-5)


@pytest.mark.parametrize("kernels", [Kernels, CpuKernels, CudaKernels])
def test_the_loss_and_gradients_are_torchvisions(pretrained, kernels):
    """The images have different numbers of boxes, and one has none."""
    benchmark = make_benchmark("retinanet", pretrained)
    backend = open_backend(benchmark.settings, Placement())
    backend.kernels = kernels()
    benchmark.adapt_to_kernels(backend.kernels)
    torch.manual_seed(0)
    model, stock = benchmark.build_model(backend), stock_retinanet((1, 1, 1, 1), 2, 8, 3, 96, 8)
    torch.nn.init.normal_(model.head["classification_head"].cls_logits.weight, std=0.3)
    stock.load_state_dict(model.state_dict())
    published = torch.load(benchmark.inputs.checkpoint.location)
    assert all(torch.equal(tensor, published[name]) for name, tensor in stock.backbone.body.state_dict().items())
    batch = benchmark.collate(read_all(benchmark.inputs.train)[:4], range(4))
    real = batch["boxes"].any(2)
    targets = [{name: batch[name][row, real[row]] for name in ("boxes", "labels")} for row in range(4)]
    assert real.sum(1).tolist() == [1, 2, 3, 0]
    loss = benchmark.loss(model, batch) / 4
    expected = sum(stock(list(batch["pixels"].permute(0, 3, 1, 2) / 255), targets).values())
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert ours.requires_grad == theirs.requires_grad, name
        assert not ours.requires_grad or relative_error(ours.grad, theirs.grad) < 1e-3, name


def test_a_step_is_adams_and_leaves_the_norms_and_first_layers(pretrained):
    benchmark = make_benchmark("retinanet", pretrained | {"IMAGE_SIZE": 32})
    torch.manual_seed(0)
    stepper, plain = make_stepper(benchmark), RetinaNet(benchmark.shape, Kernels())
    plain.load_state_dict(before := {name: tensor.clone() for name, tensor in stepper.model.state_dict().items()})
    optimizer = torch.optim.Adam(plain.parameters(), 1e-3)
    for seed in range(2):
        stepper.step([batch := benchmark.synthetic_batch(8, torch.Generator().manual_seed(seed))], 1e-3)
        optimizer.zero_grad()
        (benchmark.loss(plain, batch) / 8).backward()
        optimizer.step()
    for name, tensor in stepper.model.state_dict().items():
        if re.search(r"body\.conv1|layer1|\.bn\d|downsample\.1", name):
            assert torch.equal(tensor, before[name]), name
        else:
            assert relative_error(tensor - before[name], plain.state_dict()[name] - before[name]) < 0.02, name


@pytest.mark.parametrize("kernels", [Kernels, CpuKernels])
def test_the_focal_loss_is_torchvisions_at_extreme_logits_too(kernels):
    torch.manual_seed(0)
    logits, classes = (torch.randn(2, 600, 70) * 8 - 4).requires_grad_(), torch.randint(IGNORED, 3, (2, 600))
    wanted = (classes[..., None] == torch.arange(70)).float()
    expected = (sigmoid_focal_loss(logits, wanted).sum(2) * (classes != IGNORED)).sum(1)
    found, upstream = kernels().focal_loss(logits, classes), torch.tensor([1.0, 3.0])
    assert relative_error(found, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(each, logits, upstream)[0] for each in (found, expected))) < 1e-5


@pytest.mark.parametrize(("of_weight", "of_inputs"), [(True, True), (True, False), (False, True)])
def test_winograds_convolution_is_the_direct_one_and_skips_unwanted_gradients(monkeypatch, of_weight, of_inputs):
    """The model changes the outputs in place, its folded biases never train, and inputs come in either layout."""
    torch.manual_seed(0)
    weight, bias = torch.randn(72, 64, 3, 3, requires_grad=of_weight), torch.randn(72, requires_grad=of_inputs)
    inputs = [torch.randn(2, 36, 16, 64).permute(0, 3, 1, 2), torch.randn(3, 64, 13, 7), torch.randn(1, 64, 1, 1)]
    leaves = [each for each in (weight, bias, *(x.requires_grad_(of_inputs) for x in inputs)) if each.requires_grad]
    expected, found = (
        [y.mul_(2).add_(1) for y in kernels.biased_convolution(inputs, weight, bias)]
        for kernels in (Kernels(), CpuKernels(may_build=True))
    )
    upstream = list(map(torch.randn_like, expected))
    monkeypatch.setattr(torch, "bmm", products := Mock(wraps=torch.bmm))
    results = ([*each, *torch.autograd.grad(each, leaves, upstream)] for each in (found, expected))
    assert max(map(relative_error, *results)) < 1e-5 and products.call_count == 2 * (of_weight + of_inputs)


def test_a_wide_model_has_the_same_gradients_with_winograds_convolution():
    torch.manual_seed(0)
    shape, gradients = RetinaNetShape((1, 1, 1, 1), 1, 2, 64, image_size=128, classes=8), []
    pixels, boxes = torch.randint(256, (1, 128, 128, 3), dtype=torch.uint8), torch.tensor([[[9.0, 20, 50, 70]]])
    direct, fast = RetinaNet(shape, Kernels()), RetinaNet(shape, CpuKernels(may_build=True))
    fast.load_state_dict(direct.state_dict())
    for model in (direct, fast):
        loss = model.to(memory_format=torch.channels_last)(pixels, boxes, torch.tensor([[3]]))
        gradients.append(torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad]))
    assert max(map(relative_error, *gradients)) < 1e-3


@pytest.mark.parametrize("fixed_shapes", [True, False])
def test_detections_are_torchvisions(official, fixed_shapes):
    """The first image exceeds the limits of 1000 on a level and of 300 in all, and the second reaches neither."""
    (stock, corners), counts = official, Anchors(RetinaNetShape()).counts
    torch.manual_seed(0)
    logits = torch.randn(2, len(corners), 3) + torch.tensor([-4, -6.7])[:, None, None]
    logits[0, -counts[-1] :] += 3
    offsets = torch.randn(2, len(corners), 4) * 0.3
    offsets[:, ::50, 2:] = 9
    outputs = {"cls_logits": logits.split(counts, 1), "bbox_regression": offsets.split(counts, 1)}
    expected = stock.postprocess_detections(outputs, [corners.split(counts)] * 2, [(800, 800)] * 2)
    candidates = Candidates(800)(*outputs.values(), corners)
    assert (candidates[0, :, 5] > 0).sum() > 4000
    found = best_detections(candidates, Suppression(), fixed_shapes)
    assert len(expected[0]["scores"]) == 300 > len(expected[1]["scores"]) > 0
    for ours, theirs in zip(found, expected, strict=True):
        ours = ours[ours[:, 5] > 0]
        assert torch.allclose(ours[:, 5], theirs["scores"]) and torch.equal(ours[:, 4].long(), theirs["labels"])
        assert torch.allclose(ours[:, :4], theirs["boxes"], atol=1e-3)


def test_boxes_are_decoded_in_fp32():
    with torch.autocast("cpu", torch.bfloat16):
        boxes = decode(torch.tensor([0.03125, 0, 0, 0], dtype=torch.bfloat16), torch.tensor([700.0, 701, 732, 733]))
    assert boxes.tolist() == [701, 701, 733, 733]


def test_the_readmes_code_loads_a_narrow_model_that_detects_the_same(tiny, tmp_path, monkeypatch):
    benchmark = make_benchmark("retinanet", tiny["retinanet"] | {"IMAGE_SIZE": 64})
    torch.manual_seed(0)
    model = make_stepper(benchmark).model.requires_grad_(False)
    model.head["classification_head"].cls_logits.weight.normal_(std=1)
    benchmark.save(model, tmp_path / "weights/run_0")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "benchmarks/retinanet/README.md").read_text(), re.S)[1], names := {})
    batch = benchmark.collate(read_all(benchmark.inputs.evaluation)[:1], None)
    [expected] = names["model"].eval()([batch["pixels"][0].permute(2, 0, 1) / 255])
    found = benchmark.evaluate(model, batch)[1][0, :20]
    assert names["config"]["classes"] == ["cat", "dog", "eel"] and found[:, 5].all()
    assert torch.allclose(found[:, 5], expected["scores"][:20], atol=1e-4)
    assert torch.allclose(found[:, :4], expected["boxes"][:20] * torch.tensor([56, 40] * 2) / 64, atol=1e-2)


def test_the_rate_rises_for_whole_epochs_and_then_stays(tiny):
    benchmark = make_benchmark("retinanet", tiny["retinanet"] | {"WARMUP_EPOCHS": 2, "WARMUP_FACTOR": 0.2, "LR": 1})
    assert math.ceil(2 * len(benchmark.inputs.train) / 8) == 4
    assert list(map(benchmark.learning_rate, [0, 1, 2, 3, 4, 99])) == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1])
