"""Compare the Gaudi back end's parts with the portable ones, using the stand-in for Intel's software."""

import ast
import os
import subprocess
from importlib import import_module
from inspect import signature
from pathlib import Path

import pytest
import torch

from mlperf_train.backends.hpu import environment
from mlperf_train.backends.hpu.backend import HpuBackend
from mlperf_train.benchmarks.llm.model import LlamaShape, _rotations
from mlperf_train.errors import InputError
from mlperf_train.ops.kernels import Kernels
from mlperf_train.ops.optim import Lamb, Lars
from tests.support.gaudi_processes import SRUN, STAND_IN, open_gaudi, passes, rejected
from tests.support.helpers import COMMAND

# Process start-up

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
MPIRUN = {"OMPI_COMM_WORLD_" + name.replace("WORLD_", ""): value for name, value in TORCHRUN.items()}
SEEN = ("PT_HPU_LAZY_MODE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "HLS_MODULE_ID")
RUN = ["run", "bert/mini", "--set", "HPU_MODE=lazy"]


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        (["run", "bert/mini"], {"PT_HPU_LAZY_MODE": "1"}, ["0 0 1 0 None"]),
        (RUN, {"HABANA_VISIBLE_MODULES": "6,7"}, ["1 0 1 0 6"]),
        ([*RUN, "--devices", "2"], {"HLS_MODULE_ID": "3"}, ["1 0 2 0 0", "1 1 2 1 1"]),
        (RUN, TORCHRUN, ["1 5 8 1 1"]),
        (RUN, MPIRUN, ["1 5 8 1 1"]),
        (RUN, SRUN | {"HABANA_VISIBLE_MODULES": "4,5,6,7"}, ["1 5 8 1 5"]),
        (["bench", "bert/Gaudi2x8"], SRUN, ["1 5 8 1 1"]),
        (["doctor", "--set", "HPU_MODE=lazy"], {}, ["1 0 1 0 None"]),
    ],
    ids=["plain", "one listed card", "--devices", "torchrun", "mpirun", "srun", "bench", "doctor"],
)
def test_mode_rank_and_card_are_set_when_torch_is_imported(tmp_path, arguments, variables, expected):
    report = f"os.write(1, (' '.join(str(os.environ.get(name)) for name in {SEEN}) + '\\n').encode())"
    (tmp_path / "torch.py").write_text(f"import os\n{report}\nos._exit(0)\n")
    path = os.pathsep.join([str(tmp_path), STAND_IN, os.environ["PYTHONPATH"]])
    exported = os.environ | variables | {"PYTHONPATH": path}
    process = subprocess.run([*COMMAND, *arguments], env=exported, capture_output=True, text=True, timeout=60)
    assert sorted(process.stdout.splitlines()) == expected, process.stderr


def test_a_card_is_found_on_its_bus_by_its_module(tmp_path, monkeypatch):
    for index, module in enumerate((3, 1)):
        (card := tmp_path / f"accel{index}/device").mkdir(parents=True)
        (card / "module_id").write_text(f"{module}\n")
        (card / "pci_addr").write_text(f"0000:{index}9:00.0\n")
    monkeypatch.setattr("mlperf_train.backends.hpu.backend.CARDS", tmp_path)
    monkeypatch.setenv("HLS_MODULE_ID", "1")
    assert HpuBackend.pci_address(None) == "0000:19:00.0"


# Each check below runs in its own process.

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


@check
def setting_the_mode_after_the_plugin_has_loaded_is_rejected():
    os.environ["PT_HPU_LAZY_MODE"] = "1"
    plugin = import_module("habana_frameworks.torch")
    with pytest.raises(InputError, match="imported before PT_HPU_LAZY_MODE"):
        open_gaudi()
    os.environ["PT_HPU_LAZY_MODE"] = "0"
    with rejected("set after the plugin"):
        plugin.hpu.init()


def rope_error(backend):
    expected = _rotations(LlamaShape(), 8192, "cpu")[0]
    with backend.autocast():
        return relative_error_in_fp32(_rotations(LlamaShape(), 8192, "cpu")[0], expected)


def relative_error_in_fp32(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


@check
def our_autocast_lists_keep_angles_norms_and_losses_in_fp32():
    backend, x = open_gaudi(), torch.randn(4, 8)
    assert rope_error(backend) == 0
    with backend.autocast():
        kept = [torch.layer_norm(x.bfloat16(), [8]), x.bfloat16().log_softmax(1), x * x, x.mean()]
        kept.append(torch.group_norm(x.bfloat16(), 2))
        assert (x @ x.T).dtype == torch.bfloat16 and {each.dtype for each in kept} == {torch.float32}


@check
def intels_autocast_lists_would_ruin_the_angles():
    variables = environment._gaudi_variables
    environment._gaudi_variables = lambda *both: {k: v for k, v in variables(*both).items() if "AUTOCAST" not in k}
    assert rope_error(open_gaudi()) > 0.5


@check
def the_fused_kernels_equal_the_portable_ones_with_their_gradients():
    fused, portable = open_gaudi().kernels, Kernels()
    cos, sin = _rotations(LlamaShape(head_size=8), 6, "cpu")
    boundaries = torch.tensor([0, 3, 8, 8, 9, 14, 16], dtype=torch.int32)
    for name, sizes, rest in [
        ("rms_norm", [(5, 8), (8,)], [1e-5]),
        ("rotate", [(2, 6, 4, 8)], [cos, sin]),
        ("causal_attention", [(2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 8)], []),
        ("packed_attention", [(16, 3, 2, 8)], [boundaries, 8, 0.0]),
        ("attention", [(2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)], [torch.arange(7) < torch.tensor([[7], [3]])]),
        ("stem_convolution", [(2, 3, 9, 9), (4, 3, 7, 7)], []),
    ]:
        inputs = [torch.randn(size, requires_grad=True) for size in sizes]
        found, expected = (getattr(kernels, name)(*inputs, *rest) for kernels in (fused, portable))
        upstream = torch.randn_like(expected)
        results = [(each, *torch.autograd.grad(each, inputs, upstream)) for each in (found, expected)]
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@check
def a_recomputed_block_stays_in_fp8():
    backend = open_gaudi(FP8=1)
    matmuls, gradients = backend.kernels.matmuls, []
    x, weight = torch.randn(16, 16, requires_grad=True), torch.randn(16, 16) / 8
    for call in (matmuls.checkpoint, lambda function, rows: function(rows)):
        matmul = matmuls.new(16, 16)
        with backend.autocast():
            matmul(x, weight)  # After this call the scales no longer change.
            y = call(lambda rows, matmul=matmul: matmul(rows, weight).sin(), x)
        gradients += torch.autograd.grad(y.sum(), x)
    assert torch.equal(*gradients) and not matmul.state_dict()


def moved(build, after_a_warm_up=False):
    """Return the change in a matrix and a vector after three steps, with gradients as small as a language model's."""
    torch.manual_seed(0)
    start = [torch.randn(6, 5), torch.randn(5)]
    weights = [each.clone().requires_grad_() for each in start]
    optimizer = build(weights)

    def step(rate):
        for group in optimizer.param_groups:
            group["lr"] = rate
        for weight in weights:
            weight.grad = 1e-4 * torch.randn_like(weight)
        optimizer.step()

    if after_a_warm_up:
        step(0.0)
        for state in optimizer.state.values():
            torch._foreach_zero_(list(state.values()))
    torch.manual_seed(1)
    for rate in (100.0, 300.0, 200.0):
        step(rate)
    return torch.cat([(weight.detach() - first).flatten() for weight, first in zip(weights, start, strict=True)])


def adamw(weights):
    return torch.optim.AdamW(weights, betas=(0.9, 0.95), eps=1e-5, weight_decay=1e-3)


REFERENCES = {
    "LARS": lambda weights: Lars(weights, 0.9, 5e-5, 0.001),
    "LAMB": lambda weights: Lamb(weights, (0.9, 0.999), 1e-6, 0.01),
    "LAMB without decay": lambda weights: Lamb(weights, (0.9, 0.999), 1e-6, 0.0),
    "AdamW": adamw,
}


@check
def each_optimizer_equals_its_reference_after_a_warm_up():
    backend = open_gaudi()
    for name, reference in REFERENCES.items():
        found = moved(lambda weights, build=reference: backend.fuse_optimizer(build(weights)), after_a_warm_up=True)
        assert relative_error_in_fp32(found, moved(reference)) < 1e-4, name
    used = import_module("stand_in.watch").used
    assert used == {"FusedLars", "FusedResourceApplyMomentum", "FusedLamb"}


@check
def the_meter_reads_this_ranks_card_in_watts():
    backend = open_gaudi()
    with pytest.raises(InputError, match="HABANA_VISIBLE_MODULES"), backend.open_power_meter():
        pass
    os.environ["HLS_MODULE_ID"] = "2"
    with backend.open_power_meter() as read_watts:
        assert read_watts() == 300


@pytest.mark.slow
@pytest.mark.parametrize("function", CHECKS, ids=lambda function: function.__name__)
def test_on_the_stand_in(function):
    assert passes(function)


def test_the_real_hlml_binding_has_the_stand_ins_functions_and_its_failure_is_explained(capsys):
    real = pytest.importorskip("pyhlml")
    ours = ast.parse((Path(STAND_IN) / "pyhlml.py").read_text()).body
    for function in (node for node in ours if isinstance(node, ast.FunctionDef)):
        assert list(signature(getattr(real, function.name)).parameters) == [each.arg for each in function.args.args]
    if not Path("/usr/lib/habanalabs/libhlml.so").exists():
        card = HpuBackend.__new__(HpuBackend)
        card.describe = lambda: "GAUDI2"
        with pytest.raises(InputError, match="Uninitialized"), card.open_power_meter():
            pass
        assert not capsys.readouterr().out
