"""The model, its training and its metric, against plain torch and scikit-learn."""

import math
from importlib import import_module

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder

from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.dlrm import mini
from mlperf_train.benchmarks.dlrm.layout import CRITEO
from mlperf_train.benchmarks.dlrm.model import DlrmShape, Network
from mlperf_train.benchmarks.dlrm.sharding import shard
from mlperf_train.benchmarks.dlrm.tables import Tables
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.commands.qualify.workloads import _cut_workload, benchmarks
from mlperf_train.config.registry import estimator_of
from mlperf_train.data.order import training_requests
from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from mlperf_train.rules.facts import FACTS
from tests.benchmarks.dlrm import plain
from tests.benchmarks.dlrm.scores import auc_of, scored
from tests.support.clicks import click_arrays
from tests.support.helpers import make_benchmark, make_stepper, relative_error, settings_of


@pytest.mark.parametrize("changes", [{}, {"COMPILE": 0}, {"GRADIENT_STEPS": 4, "NUM_WORKERS": 2}])
def test_a_run_is_plain_torchs_dense_adagrad_in_the_files_order(tiny, train, tmp_path, changes):
    """Tiny gradients are near epsilon, so this also shows its value, and the scale of the tables' gradients."""
    train("dlrm", tiny["dlrm"] | {"LR": 1e-30, "SAVE_DIR": tmp_path / "start"})
    result = train("dlrm", tiny["dlrm"] | changes | {"SAVE_DIR": tmp_path / "end"})
    start, expected, found = (plain.load_saved(tmp_path / name) for name in ("start", "start", "end"))
    losses = plain.train(*expected, click_arrays(64, 0), 16, tiny["dlrm"]["LR"])
    held_out = click_arrays(41, 1)
    auc = roc_auc_score(held_out[0], plain.logits_of(*found, held_out).sigmoid())
    assert result.curve()[:2] == pytest.approx(losses[1::2], rel=1e-5) and result.curve()[-1] == pytest.approx(auc)
    for before, right, ours in zip(
        *([*each.values(), *tables] for each, tables in (start, expected, found)), strict=True
    ):
        assert relative_error(ours - before, right - before) < 2e-3
    unused = np.setdiff1d(np.arange(400), click_arrays(64, 0)[2][2])
    assert len(unused) > 50 and torch.equal(found[1][2][unused], start[1][2][unused])


def test_the_official_sizes_schedule_and_order():
    benchmark = synthetic_benchmark(settings_of("dlrm/DGXH100", {}), replicas=8)[0]
    with torch.device("meta"):
        sizes = [each.numel() for each in Network(benchmark.shape).parameters()]
    assert (sum(sizes), len(sizes), sum(CRITEO.rows) * 128) == (16_044_545, 25, 26_135_627_264)
    assert 4 * CRITEO.values == 912 and round(estimator_of(benchmark).flops_per_sample([]) / 1e6) == 96
    assert (benchmark.last_step, next(benchmark.evaluation_steps())) == (75_868, 3793)
    assert benchmark.epoch_num(3793) == 3793 / 75_868
    order, last = benchmark.order(len(benchmark.inputs.train), seed=5), benchmark.last_step
    [[request]] = training_requests(order, benchmark.batching, 7, last, last - 1)
    assert np.array_equal(request.indices, np.arange(last * 55_296 - 6912, last * 55_296))
    assert 2**31 < request.indices[-1] < len(benchmark.inputs.train)


def test_a_users_last_rows_are_trained_on(tiny):
    assert make_benchmark("dlrm", tiny["dlrm"] | {"BATCHSIZE": 30}).last_step == 3


def test_starting_weights(tiny):
    torch.manual_seed(0)
    network, backend = Network(DlrmShape(width=16)), open_backend(settings_of("dlrm", tiny["dlrm"]), Placement())
    for layer in network.cross:
        deviation = math.sqrt(2 / sum(layer.v.shape))
        assert [layer.v.std().item(), layer.w.std().item()] == pytest.approx([deviation] * 2, rel=0.03)
        assert layer.v.max() > 3 * deviation and not layer.bias.any()
    first, second = (Tables([300_000, 900], [1, 1], 16, backend) for _ in range(2))
    for tables in (first, second):
        tables.place(World())
    for _, table in first.whole_tensors():
        scaled = table * len(table) ** 0.5
        assert 0.99 < scaled.max() <= 1.0001 and -1.0001 <= scaled.min() < -0.99
        assert scaled.std().item() == pytest.approx(3**-0.5, rel=0.02)
        assert torch.corrcoef(table.T).triu(1).abs().max() < 5 / len(table) ** 0.5
    assert not torch.equal(first.weights[:100], first.weights[2**18 :][:100])
    assert not torch.equal(first.weights, second.weights) and not first.squares.any()


def test_in_bf16_the_scores_and_the_accumulators_keep_32_bits(tiny):
    torch.manual_seed(0)
    benchmark = make_benchmark("dlrm", tiny["dlrm"] | {"PRECISION": "bf16"})
    stepper, batch = make_stepper(benchmark), benchmark.synthetic_batch(512, torch.Generator().manual_seed(0))
    stepper.step([batch], 0.01)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        scores, _ = benchmark.evaluate(stepper.model, batch)
    squares = [stepper.model.tables.squares, *(state["square"] for state in stepper.optimizer.state.values())]
    assert len(scores.unique()) > 500 and {each.dtype for each in squares} == {torch.float32}


@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 16, 72, 512])
def test_no_rank_holds_a_whole_table_or_much_more_than_its_share(ranks):
    sharding = shard(CRITEO.rows, CRITEO.lookups, 128, ranks)
    assert all(len(set(holders)) * sharding.width == 128 > sharding.width for holders in sharding.holders)
    values = max(sharding.totals(CRITEO.rows)) * sharding.width
    assert values <= 128 * sum(CRITEO.rows) / ranks + 40_000_000 * sharding.width
    if ranks in (2, 4, 8, 16):
        assert max(sharding.totals(CRITEO.lookups)) * sharding.width <= 1.15 * 214 * 128 / ranks


def test_tables_that_cannot_fit_are_refused(tiny, monkeypatch):
    backend = open_backend(settings_of("dlrm", tiny["dlrm"]), Placement())
    with pytest.raises(InputError, match="MAX_TABLE_ROWS"):
        Tables([2**31 - 1], [1], 512, backend).place(World())
    with pytest.raises(InputError, match="lower BATCHSIZE"):
        make_benchmark("dlrm", tiny["dlrm"] | {"BATCHSIZE": 2**28}).build_model(backend)


@pytest.mark.slow
def test_on_a_cpu_qualify_times_the_mini():
    assert _cut_workload(benchmarks()["dlrm_dcnv2"], ["DEVICE=cpu"], 1).name == "dlrm_mini"


@pytest.mark.parametrize(
    ("count", "share", "levels"), [(9, 0.5, 2), (5003, 0.03, 50), (5003, 0.9, 1), (200_000, 0.5, 2**24)]
)
def test_the_auc_is_scikit_learns(count, share, levels):
    """The last case has more pairs than 32 bits can count."""
    scores, labels, real = scored(count, share, levels)
    assert auc_of(scores, labels, real) == pytest.approx(roc_auc_score(labels[real], scores[real]), abs=1e-12)


def test_a_score_that_is_no_number_gives_no_auc():
    scores, labels, real = scored(100, 0.5, 10)
    assert math.isnan(auc_of(scores.index_fill(0, torch.tensor(3), math.nan), labels, real))


@pytest.mark.slow
def test_the_minis_target_needs_the_tables_and_their_products(train, monkeypatch):
    """The first control is the same model with sums of 0. The second has each category's effect, but no product."""
    monkeypatch.setattr(Tables, "forward", lambda _, indices: torch.zeros(len(indices), 26 * 16))
    monkeypatch.setattr(Tables, "update", lambda *_: None)
    settings = {"SEED": 1, "DEVICE": "cpu", "NUMEPOCHS": 1, "BATCHSIZE": 1024, "EVALS_PER_EPOCH": 1}
    result = train("dlrm/mini", settings, "--runs", 1)
    assert result.status == 1 and max(record.value for record in result.log().all("eval_accuracy")) < 0.62

    folder = make_benchmark("dlrm/mini", {}).inputs.train.shards[0].path.parent
    rows = [np.fromfile(folder / f"{name}_data.bin", np.int32).reshape(-1, 228) for name in ("train", "val")]
    columns = 14 + np.cumsum([0, *mini.LAYOUT.lookups[:-1]])
    encoder = OneHotEncoder(handle_unknown="ignore").fit(rows[0][:, columns])
    additive = LogisticRegression().fit(encoder.transform(rows[0][:, columns]), rows[0][:, 0])
    auc = roc_auc_score(rows[1][:, 0], additive.decision_function(encoder.transform(rows[1][:, columns])))
    assert 0.62 < auc < FACTS["dlrm"].mini_target - 0.05


def test_nvidias_config_states_global_batches(load):
    text = "DGXNNODES=16 DGXNGPU=4 BATCHSIZE=135168 BATCHSIZE_EVAL=1048576 LEARNING_RATE=0.0034 SHARDING_PLAN=auto "
    text += "USE_MIXED_PRECISION=true SCALER=20480 MEM_COMM_BW_RATIO=9 GEN_LOSS_SUMMARY=true MINIMUM_TRAINING_TIME=10 "
    text += "DP_SHARDING_THRESHOLD=0 RUN_SCRIPT=train.py DATADIR_VAL=/val"
    settings = load("dlrm", text).settings
    assert (settings.batchsize, settings.val_mbs, settings.lr, str(settings.evaldir)) == (2112, 16384, 0.0034, "/val")
    assert load("dlrm", text, "BATCHSIZE=768").settings.batchsize == 768
    with pytest.raises(InputError, match="WARMUP_STEPS"):
        load("dlrm", f"{text} WARMUP_STEPS=100")


def test_torchrec_loads_the_saved_weights_and_gives_the_same_logits(tiny, train, tmp_path):
    torchrec = pytest.importorskip("torchrec")
    train("dlrm", tiny["dlrm"] | {"SAVE_DIR": tmp_path / "saved"})
    (weights, tables), arrays = plain.load_saved(tmp_path / "saved"), click_arrays(41, 1)
    names, bags = [str(number) for number in range(len(tables))], list(map(torch.from_numpy, arrays[2]))
    configs = [torchrec.EmbeddingBagConfig(*tables[int(name)].shape, name, feature_names=[name]) for name in names]
    collection = torchrec.EmbeddingBagCollection(configs)
    model = import_module("torchrec.models.dlrm").DLRM_DCN(collection, 3, [64, 32, 16], [128, 128, 64, 32, 1], 3, 64)
    rows = {f"sparse_arch.embedding_bag_collection.embedding_bags.{name}.weight": tables[int(name)] for name in names}
    model.load_state_dict(weights | rows)
    lengths = torch.tensor([bag.shape[1] for bag in bags]).repeat_interleave(41)
    features = torchrec.KeyedJaggedTensor(names, torch.cat([bag.flatten() for bag in bags]), lengths=lengths)
    found = model(torch.from_numpy(arrays[1]), features)[:, 0]
    torch.testing.assert_close(found, plain.logits_of(weights, tables, arrays))
