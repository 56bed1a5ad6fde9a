"""ResNet against torchvision and TensorFlow, and the ways in which it could depart from the reference unnoticed."""

import io
import json
import math
from itertools import islice
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from safetensors.torch import load_file

from mlperf_train.benchmarks.resnet.benchmark import ResNetBenchmark, ResNetInputs
from mlperf_train.benchmarks.resnet.data import find_images
from mlperf_train.benchmarks.resnet.model import ResNet, ResNetShape
from mlperf_train.data.images import host_decoder
from mlperf_train.data.images.views import CenterCrop, RandomCrop, random_crop
from mlperf_train.engine.run_spec import make_run_spec
from mlperf_train.errors import InputError
from mlperf_train.ops.kernels import Kernels
from tests.support.assets import write_images
from tests.support.helpers import TENSORFLOW, make_benchmark, make_stepper, read_all, relative_error, settings_of


def official(replicas=8, **settings):
    inputs = ResNetInputs(range(1_281_167), range(50_000), None, [""] * 1000)
    return ResNetBenchmark(settings_of("resnet/DGXH100", settings), inputs, replicas)


def encoded(image, file_format):
    buffer = io.BytesIO()
    image.save(buffer, file_format)
    return buffer.getvalue()


def view_of(image, view, seed=None):
    return host_decoder.reference_view(image, view, view.cut(*image.shape[:2], [], seed))


def test_outputs_gradients_and_statistics_match_torchvision():
    torch.manual_seed(0)
    ours, stock = ResNet(ResNetShape(), Kernels()).double(), torchvision.models.resnet50().double()
    ours.load_state_dict(stock.state_dict())
    pixels, labels = torch.randn(3, 3, 64, 64, dtype=torch.float64), torch.tensor([1, 500, 999])
    outputs = [model(pixels) for model in (ours, stock)]
    for output in outputs:
        F.cross_entropy(output, labels).backward()
    assert relative_error(*outputs) < 1e-9
    for name, parameter in ours.named_parameters():
        assert relative_error(parameter.grad, stock.get_parameter(name).grad) < 1e-7, name
    assert relative_error(ours.eval()(pixels), stock.eval()(pixels)) < 1e-9
    sizes = [parameter.numel() for parameter in ours.parameters()]
    assert (sum(sizes), len(sizes)) == (25_557_032, 161)


def test_initialisation_is_the_references_not_torchvisions():
    torch.manual_seed(0)
    model = ResNet(ResNetShape(), Kernels()).requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            by_fan_in = math.sqrt(2 / module.weight[0].numel())
            assert module.weight.std() == pytest.approx(by_fan_in, rel=0.05)
            assert module.weight.abs().max() < 2.28 * by_fan_in
        if isinstance(module, torch.nn.BatchNorm2d):
            assert (module.weight == 1).all() and (module.bias == 0).all()
            assert (module.eps, module.momentum) == (1e-5, 0.1)
    assert model.fc.weight.std() == pytest.approx(0.01, rel=0.01) and not model.fc.bias.any()
    assert model.fc.weight.abs().max() > 0.04  # A uniform draw of that deviation ends at 0.018.


def test_the_gradient_is_that_of_the_mean_smoothed_loss(tiny):
    benchmark = make_benchmark("resnet", tiny["resnet"] | {"BATCHSIZE": 8, "GRADIENT_STEPS": 2})
    stepper = make_stepper(benchmark)
    batches = [benchmark.synthetic_batch(4, torch.Generator().manual_seed(seed)) for seed in range(2)]
    with torch.no_grad():
        probabilities = torch.cat([stepper.model(batch["pixels"]) for batch in batches]).softmax(1)
    smoothed = 0.9 * F.one_hot(torch.cat([batch["labels"] for batch in batches]), 3) + 0.1 / 3
    loss = stepper.step(batches, learning_rate=1.0)
    assert relative_error(loss, -(smoothed * probabilities.log()).sum(1).mean()) < 1e-5
    # The bias starts at 0 and has no trust ratio, so after one step it is minus its gradient.
    assert relative_error(-stepper.model.network.fc.bias, (probabilities - smoothed).mean(0)) < 1e-4


def test_the_network_gets_mean_subtracted_pixels_in_channels_last(tiny):
    benchmark = make_benchmark("resnet", tiny["resnet"])
    model, seen = make_stepper(benchmark).model, []
    model.network.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    batch = benchmark.collate(
        [{"image": encoded(Image.new("RGB", (9, 9), (200, 100, 0)), "PNG"), "label": 0, "origin": ""}] * 2, None
    )
    model(batch["pixels"])
    assert batch["pixels"].dtype == torch.uint8
    assert seen[0][0, :, 0, 0].tolist() == pytest.approx([200 - 123.68, 100 - 116.78, -103.94], abs=1e-4)
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in (seen[0], model.network.conv1.weight))


def test_schedule_and_cadence():
    intel = official(BATCHSIZE=256, LR=9, NUMEPOCHS=36, WARMUP_EPOCHS=3)
    assert intel.hyperparameters()["lars_opt_learning_rate_decay_steps"] == 20_626  # As Intel's v2.1 logs have it.
    rates = [intel.learning_rate(step) for step in (0, 625, 1875, 1875 + 10_313, 1875 + 20_626)]
    assert rates == pytest.approx([0, 3, 9, 1e-4 + (9 - 1e-4) / 4, 1e-4])
    shipped = official()
    assert [shipped.epoch_num(step) for step in islice(shipped.evaluation_steps(), 9)] == list(range(3, 36, 4))
    assert shipped.learning_rate(35 * 400) > 0.03  # The schedule runs on past the epoch that converges.


@pytest.mark.parametrize(
    ("changes", "last_evaluations"),
    [
        ({}, [35, 39]),
        ({"BATCHSIZE": 256, "NUMEPOCHS": 36}, [35, 39]),
        ({"NUMEPOCHS": 35}, [31, 35]),
        ({"EVAL_OFFSET": 0}, [33, 37]),
        ({"NUMEPOCHS": 2}, [2]),
        ({"TARGET": 0.7}, [35, 37]),
        ({"IMAGE_SIZE": 160}, [35, 37]),
        ({"EVAL_OFFSET": 6}, [35, 37]),
    ],
)
def test_the_last_evaluation_sees_the_whole_schedule(changes, last_evaluations):
    benchmark = official(**changes)
    steps = make_run_spec(benchmark, built_in_data=False).evaluation_steps
    assert [benchmark.epoch_num(step) for step in steps[-2:]] == last_evaluations and steps[-1] == benchmark.last_step


def test_the_epochs_after_the_decay_change_nothing_before_it_and_keep_the_final_rate():
    shipped, custom = official(), official(TARGET=0.7)
    rates = [shipped.learning_rate(step) for step in range(shipped.last_step)]
    assert rates[: 37 * 400] == [custom.learning_rate(step) for step in range(custom.last_step)]
    assert set(rates[37 * 400 + 1 :]) == {1e-4} and shipped.hyperparameters() == custom.hyperparameters()


@pytest.mark.parametrize("expected", json.loads((TENSORFLOW / "crop_quantiles.json").read_text()))
def test_crops_are_distributed_as_tensorflows(expected):
    rng, smallest = Random(0), official().settings.crop_min_area
    top, left, bottom, right = np.array(
        [random_crop(375, 500, smallest, expected["boxes"], rng) for _ in range(20_000)]
    ).T
    for name, values in {"top": top, "left": left, "height": bottom - top, "width": right - left}.items():
        assert np.quantile(values, [0.02, 0.25, 0.5, 0.75, 0.98]) == pytest.approx(expected[name], abs=6), name
    areas = (bottom - top) * (right - left) / (375 * 500)
    assert areas.min() == pytest.approx(0.05 if expected["boxes"] else 0.1, abs=0.002)


def test_half_the_training_views_are_flipped_and_evaluation_is_the_central_crop():
    ramp = torch.arange(250, dtype=torch.uint8)[None, :, None].expand(190, 250, 3)
    views = [view_of(ramp, RandomCrop(16, "bilinear", 0.05, True), seed) for seed in range(400)]
    assert 160 < sum(view[0, 0, 0] > view[0, -1, 0] for view in views) < 240
    photo = torch.randint(256, (375, 500, 3), dtype=torch.uint8)
    resized = torchvision.transforms.functional.resize(photo.permute(2, 0, 1).float(), [256], antialias=False)
    view = view_of(photo, official().images.evaluation)
    assert (view.permute(2, 0, 1) - resized[:, 16:240, 58:282]).abs().max() < 1.5


@pytest.mark.parametrize(
    ("mode", "colour", "file_format", "expected"),
    [
        ("L", 90, "JPEG", (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (10, 20, 30, 255), "PNG", (10, 20, 30)),
        ("I;16", 90 * 256, "PNG", (90, 90, 90)),
        ("I;16", 90 * 256, "PPM", (90, 90, 90)),
    ],
)
def test_every_colour_mode_becomes_rgb_whatever_the_suffix(tmp_path, tiny, mode, colour, file_format, expected):
    write_images(tmp_path, {"train": 1, "val": 1})
    (tmp_path / "val/cat/0.JPEG").write_bytes(encoded(Image.new(mode, (30, 20), colour), file_format))
    benchmark = make_benchmark("resnet", tiny["resnet"] | {"DATADIR": tmp_path})
    pixels = benchmark.collate(read_all(benchmark.inputs.evaluation), None)["pixels"]
    assert pixels[0, 8, 8].tolist() == pytest.approx(expected, abs=2)


def test_class_folders_are_labelled_as_torchvision_labels_them(tmp_path):
    write_images(tmp_path, {"Train": 3, "val": 2}, classes=("n02", "n01", "N03"))
    expected = torchvision.datasets.ImageFolder(tmp_path / "Train").samples
    for litter in ("Train/.DS_Store", "Train/n01/._000.png", "Train/n01/Thumbs.db", "Train/.ipynb_checkpoints/a.png"):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_text("litter")
    train, evaluation, _ = find_images(tmp_path)
    assert [(sample["origin"], sample["label"]) for sample in read_all(train)] == expected
    assert len(evaluation) == 6


def test_a_folder_without_a_validation_part_holds_out_a_fifth(tmp_path):
    train, evaluation, classes = find_images(write_images(tmp_path, {".": 10}))
    trained, held_out = ({sample["origin"] for sample in read_all(split)} for split in (train, evaluation))
    assert (len(trained), len(held_out), len(trained | held_out), classes) == (24, 6, 30, ["cat", "dog", "eel"])


@pytest.mark.parametrize("parts", [("training", "testing"), ("train", "eval")])
def test_other_names_for_the_two_parts(tmp_path, parts):
    train, evaluation, classes = find_images(write_images(tmp_path, dict(zip(parts, (4, 3), strict=True))))
    assert (len(train), len(evaluation), classes) == (12, 9, ["cat", "dog", "eel"])


def test_parts_are_never_taken_for_classes_nor_classes_for_parts(tmp_path):
    names = ["bus", "train", "valid"]
    assert find_images(write_images(tmp_path / "flat", {".": 5}, names))[2] == names
    with pytest.raises(InputError, match="name them train/ and val/"):
        find_images(write_images(tmp_path / "split", {"fit": 2, "holdout": 2}))


def test_every_visit_to_an_image_is_augmented_anew_and_every_seed_has_its_order(tiny, train, monkeypatch):
    visits, collate = [], ResNetBenchmark.collate

    def watch(self, samples, seeds):
        batch = collate(self, samples, seeds)
        if seeds:
            visits.extend(zip((sample["origin"] for sample in samples), batch["pixels"], strict=True))
        return batch

    monkeypatch.setattr(ResNetBenchmark, "collate", watch)
    train("resnet", tiny["resnet"], "--runs", 2)
    origins = [origin for origin, _ in visits]
    assert len(visits) == 128 and origins[:64] != origins[64:]
    assert len({view.numpy().tobytes() for _, view in visits}) > 120  # Of 33 images.


def test_tensorflows_records_count_labels_from_one(tiny, train):
    training, evaluation, classes = find_images(TENSORFLOW / "imagenet")
    samples = read_all(training)
    assert [sample["label"] for sample in samples] == [0, 99, 199, 49, 999]
    assert [int(host_decoder.decode(sample["image"])[0, 0, 0]) for sample in samples] == [1, 100, 200, 50, 1000 % 256]
    assert [sample["objects"] for sample in samples[:2]] == [[(0.125, 0.25, 0.5, 0.75)], []]
    assert (len(evaluation), len(classes)) == (3, 1000)
    result = train("resnet", tiny["resnet"] | {"DATADIR": TENSORFLOW / "imagenet", "BATCHSIZE": 4})
    assert len(result.log().all("eval_accuracy")) == 2


def test_torchvision_loads_the_saved_weights_and_finds_the_logged_accuracy(tiny, train, tmp_path):
    result = train("resnet", tiny["resnet"] | {"SAVE_DIR": tmp_path / "saved", "LR": 0.3, "NUMEPOCHS": 10})
    config = SimpleNamespace(**json.loads((tmp_path / "saved/config.json").read_text()))
    stock = torchvision.models.ResNet(
        torchvision.models.resnet.Bottleneck, config.layers, len(config.classes), width_per_group=config.width_per_group
    )
    stock.load_state_dict(load_file(tmp_path / "saved/model.safetensors"))
    correct, central = [], CenterCrop(config.image_size, "bilinear", round(config.image_size / 0.875))
    for path, label in torchvision.datasets.ImageFolder(tiny["resnet"]["DATADIR"] / "val").samples:
        view = view_of(torch.tensor(np.array(Image.open(path))), central)
        correct.append(
            stock.eval()((view - torch.tensor(config.channel_means)).permute(2, 0, 1)[None]).argmax() == label
        )
    assert result.curve()[-1] == pytest.approx(np.mean(correct)) and np.mean(correct) > 0.5


@pytest.mark.parametrize("setting", [{"WD": 3e-5}, {"MOM": 0.95}, {"LARSETA": 0.002}, {"LABELSMOOTHING": 0.2}])
def test_hyperparameters_that_the_closed_division_fixes(setting):
    assert official().closed_division_breaches() == []
    [breach] = official(**setting).closed_division_breaches()
    assert breach.startswith(next(iter(setting)))
