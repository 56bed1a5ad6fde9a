"""The UNet, its loss, its optimizer and the sampler, against diffusers and the reference's formulas."""

from dataclasses import replace
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from mlperf_train.backends.cpu import winograd
from mlperf_train.backends.cpu.kernels import CpuKernels
from mlperf_train.benchmarks.stable_diffusion import diffusion, mini
from mlperf_train.benchmarks.stable_diffusion.estimator import forward_flops
from mlperf_train.benchmarks.stable_diffusion.saving import SCHEDULER, diffusers_config, diffusers_tensors, save_unet
from mlperf_train.benchmarks.stable_diffusion.shape import Shape
from mlperf_train.benchmarks.stable_diffusion.unet import UNet
from mlperf_train.commands.plan.assumed import Assumed
from mlperf_train.ops.group_norm import group_norm_by_channel
from mlperf_train.ops.kernels import Kernels
from tests.support.helpers import make_benchmark, make_stepper, read_all, relative_error, settings_of

NAME = "stable_diffusion"
NARROW = Shape(
    (16, 32, 32), head_size=8, groups=4, transformer_groups=8, zero_start=False, latent_size=8, text_width=24
)


def random_unet(shape):
    torch.manual_seed(0)
    unet = UNet(shape, Kernels())
    for vector in (each for each in unet.parameters() if each.ndim == 1):
        vector.data += torch.randn_like(vector) / 4
    return unet


def inputs_for(shape, count=3):
    latents = torch.randn(count, 4, shape.latent_size, shape.latent_size)
    return latents, torch.tensor([0.0, 421, 999][:count]), torch.randn(count, 5, shape.text_width)


def stock_unet(unet):
    stock = diffusers.UNet2DConditionModel(**diffusers_config(unet.shape))
    stock.load_state_dict(diffusers_tensors(unet.state_dict()))
    for name, module in stock.named_modules():
        if name.endswith(".norm"):
            module.num_groups = unet.shape.transformer_groups
    return stock


def test_the_loss_and_every_gradient_are_those_of_diffusers(tiny):
    unet, (noisy, times, context) = random_unet(NARROW), inputs_for(NARROW)
    stock, batch = stock_unet(unet), {"noisy": noisy, "times": times, "tokens": context, "targets": noisy.flip(0)}
    found = make_benchmark(NAME, tiny[NAME]).loss(unet, batch) / len(noisy)
    expected = F.mse_loss(stock(noisy, times, context).sample, batch["targets"])
    (found + expected).backward()
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = diffusers_tensors({name: each.grad for name, each in unet.named_parameters()})
    assert max(relative_error(gradients[name], each.grad) for name, each in stock.named_parameters()) < 1e-3


def test_the_official_unet_has_the_references_sizes_norms_and_flops():
    with torch.device("meta"):
        unet, inputs = UNet(Shape(), Kernels()), (torch.empty(1, 4, 64, 64), torch.empty(1), torch.empty(1, 77, 1024))
        with FlopCounterMode(display=False) as counter:
            unet(*inputs)
    sizes = [each.numel() for each in unet.parameters()]
    assert (len(sizes), sum(sizes)) == (686, 865_910_724)
    norms = [(each.num_groups, each.eps) for each in unet.modules() if isinstance(each, torch.nn.GroupNorm)]
    assert sorted(norms) == [(16, 1e-5)] * 45 + [(32, 1e-6)] * 16
    assert forward_flops(Shape()) == counter.get_total_flops() == pytest.approx(804e9, rel=1e-3)


def test_the_last_layer_of_each_block_starts_at_zero_and_the_rest_as_in_torch():
    tensors = diffusers_tensors(UNet(replace(NARROW, zero_start=True), Kernels()).state_dict())
    zero = {name for name, each in tensors.items() if not each.any() and "norm" not in name}
    assert zero == {name for name in tensors if name.split(".")[-2] in ("conv2", "proj_out", "conv_out")}
    weight = tensors["mid_block.resnets.0.conv1.weight"]
    assert weight.std().item() == pytest.approx(torch.nn.Conv2d(32, 32, 3).weight.std().item(), rel=0.03)


@pytest.mark.parametrize("groups", [4, 8])
def test_saved_weights_compute_the_same_in_diffusers(tmp_path, monkeypatch, groups):
    shape = replace(NARROW, widths=(16, 32), blocks=1, groups=groups)
    unet, inputs = random_unet(shape), inputs_for(shape)
    save_unet(unet.state_dict(), shape, folder := tmp_path / "saved")
    if groups == shape.transformer_groups:
        loaded = diffusers.UNet2DConditionModel.from_pretrained(folder)
    else:
        with pytest.raises(TypeError):  # It would compute another function.
            diffusers.UNet2DConditionModel.from_pretrained(folder)
        monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        monkeypatch.syspath_prepend(tmp_path / "modules")
        loaded = diffusers.AutoModel.from_pretrained(str(folder), trust_remote_code=True)
    assert relative_error(loaded(*inputs).sample, unet(*inputs)) < 1e-5
    assert diffusers.DDIMScheduler.from_pretrained(folder).config.prediction_type == "v_prediction"


def test_only_the_official_data_gets_two_numbers_of_groups(tiny):
    def shape(settings):
        return Assumed(settings_of(NAME, settings), 8).benchmark.inputs.shape

    assert shape({}) == Shape() and shape({"NORM_GROUPS": 32}).groups == 32
    assert make_benchmark(NAME, tiny[NAME]).inputs.shape.groups == mini.SHAPE.transformer_groups


def test_a_sample_is_drawn_scaled_and_noised_as_in_diffusers():
    moments = np.random.default_rng(0).normal(size=(8, 4, 4)).astype(np.float32)
    moments[4:, 0, :2] = -90, 90
    posterior = diffusers.models.autoencoders.vae.DiagonalGaussianDistribution(torch.from_numpy(moments)[None])
    scheduler = diffusers.DDIMScheduler(**SCHEDULER)
    for seed in range(5):
        deviates, noise, time = map(torch.tensor, diffusion.draw((4, 4, 4), seed))
        arguments = 0.18215 * (posterior.mean + posterior.std * deviates), noise[None], time[None]
        noisy, target, _ = map(torch.tensor, diffusion.noised(moments, seed))
        torch.testing.assert_close(noisy, scheduler.add_noise(*arguments)[0], rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(target, scheduler.get_velocity(*arguments)[0], rtol=1e-4, atol=1e-5)


def test_time_steps_are_uniform_and_both_noises_are_normal_and_independent():
    deviates, noise, times = map(np.array, zip(*(diffusion.draw((4,), seed) for seed in range(8000)), strict=True))
    assert (times.min(), times.max()) == (0, 999) and abs(np.bincount(times // 100) - 800).max() < 100
    assert np.cov(deviates.ravel(), noise.ravel()) == pytest.approx(np.eye(2), abs=0.03)


def test_noise_depends_only_on_the_samples_seed_and_no_caption_is_dropped(tiny):
    benchmark = make_benchmark(NAME, tiny[NAME])
    samples = read_all(benchmark.inputs.train)[:1] * 200
    whole, part = benchmark.collate(samples, range(200)), benchmark.collate(samples[:2], range(7, 9))
    assert all(torch.equal(whole[name][7:9], part[name]) for name in whole)
    assert len(whole["noisy"].unique(dim=0)) == 200 and len(whole["tokens"].unique(dim=0)) == 1
    model = make_stepper(benchmark).model
    model.unet = random_unet(replace(mini.SHAPE, zero_start=False))
    assert benchmark.loss(model, part) == benchmark.loss(model, part)  # So a graph's replays draw nothing either.


@pytest.mark.parametrize("steps", [50, 7])
def test_the_sampler_is_diffusers_ddim_with_guidance(steps):
    def unet(x, times, context):
        return torch.tanh(x.roll(1, 1) * context + times.view(-1, 1, 1, 1) / 500)

    (noise, captions, empty), scheduler = torch.randn(3, 2, 4, 2, 2), diffusers.DDIMScheduler(**SCHEDULER)
    scheduler.set_timesteps(steps)
    assert steps != 50 or scheduler.timesteps.tolist() == list(range(981, 0, -20))
    x = noise
    for time in scheduler.timesteps:
        unguided, guided = (unet(x, time, context / 8) for context in (empty, captions))
        x = scheduler.step(unguided + 8 * (guided - unguided), time, x).prev_sample
    assert relative_error(diffusion.generate(unet, noise, captions / 8, empty / 8, steps, 8), x / 0.18215) < 1e-4


def test_guidance_starts_from_the_encoded_empty_caption(tiny, monkeypatch):
    benchmark, calls = make_benchmark(NAME, tiny[NAME]), []
    monkeypatch.setattr(diffusion, "generate", lambda *arguments: calls.append(arguments))
    model = make_stepper(benchmark).model
    benchmark.evaluate(model, benchmark.collate(read_all(benchmark.inputs.evaluation)[:1], None))
    assert torch.equal(calls[0][3], model.text(torch.tensor([[1, 2, 0, 0, 0, 0, 0]]))) and calls[0][3].any()


def test_a_lazy_device_launches_each_step_of_the_sampler_and_whole_training_passes(tiny, monkeypatch):
    benchmark, marks = make_benchmark(NAME, tiny[NAME] | {"SAMPLING_STEPS": 3}), []
    monkeypatch.setattr("mlperf_train.backends.base.Backend.mark_step", lambda _: marks.append(1))
    model = make_stepper(benchmark).model
    benchmark.loss(model, benchmark.synthetic_batch(1, torch.Generator()))
    benchmark.evaluate(model.eval(), benchmark.collate(read_all(benchmark.inputs.evaluation)[:1], None))
    assert len(marks) == 3


def test_the_rate_is_the_base_times_the_global_batch_and_every_weight_decays():
    benchmark = Assumed(settings_of(f"{NAME}/DGXB200", {}), 8).benchmark
    rates = [benchmark.learning_rate(step) / 7.168e-5 for step in (0, 500, 1000, 9999)]
    assert rates == pytest.approx([1e-6, 0.5000005, 1, 1], rel=1e-9)
    assert benchmark.hyperparameters()["opt_base_learning_rate"] == pytest.approx(7.168e-5)
    [group] = benchmark.build_optimizer(list(torch.nn.Linear(2, 2).parameters())).param_groups
    assert (len(group["params"]), group["weight_decay"], group["betas"], group["eps"]) == (2, 0.01, (0.9, 0.999), 1e-8)
    assert benchmark.clip_norm is None


def assert_same_passes(ours, theirs, *tensors, tolerance):
    results = [each(*tensors) for each in (ours, theirs)]
    upstream = torch.randn_like(results[0])
    found, expected = ([result, *torch.autograd.grad(result, tensors, upstream)] for result in results)
    assert max(map(relative_error, found, expected)) < tolerance


def test_the_group_norm_for_compilers_is_torchs():
    norm, x, offset = torch.nn.GroupNorm(3, 12), 50 + torch.randn(2, 5, 4, 12), torch.randn(2, 12)
    norm.weight.data.normal_()

    def torchs(x, offset, *_):
        return norm((x + offset[:, None, None]).permute(0, 3, 1, 2).contiguous()).permute(0, 2, 3, 1)

    tensors = x.requires_grad_(), offset.requires_grad_(), norm.weight, norm.bias
    assert_same_passes(lambda x, offset, *_: group_norm_by_channel(x, norm, offset), torchs, *tensors, tolerance=1e-4)


@pytest.mark.parametrize(
    ("height", "width", "threads", "step"),
    [(24, 16, 1, 4), (27, 13, 3, 4), (8, 8, 1, 2), (13, 7, 3, 2), (5, 3, 1, None)],
)
def test_the_cpus_convolutions_are_torchs(request, height, width, threads, step):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((3, height, width, 64), (80, 3, 3, 64), (80,))]
    assert winograd.is_wide(*tensors[:2]) and not winograd.is_wide(tensors[0].bfloat16(), tensors[1])
    assert winograd.best_step(tensors[0]) == step
    ours, plain = (partial(kernels.pixel_convolution, stride=1) for kernels in (CpuKernels(may_build=True), Kernels()))
    assert not torch.equal(ours(*tensors), plain(*tensors))
    assert_same_passes(ours, plain, *tensors, tolerance=1e-5)


def test_without_a_compiler_they_warn_once_and_use_torchs(monkeypatch, capsys):
    monkeypatch.setenv("CC", "/no/such/cc")
    monkeypatch.setattr(winograd, "_library", winograd._library.__wrapped__)
    tensors = [torch.randn(shape) for shape in ((1, 32, 32, 64), (64, 3, 3, 64), (64,))]
    for _ in range(2):
        found = CpuKernels(may_build=True).pixel_convolution(*tensors, 1)
    assert torch.equal(found, Kernels().pixel_convolution(*tensors, 1))
    assert capsys.readouterr().err.count("Install a C compiler") == 1
