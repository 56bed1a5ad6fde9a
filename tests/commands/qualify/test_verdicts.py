"""The stages' verdicts on clusters of accelerators, whose answers are made up."""

from dataclasses import asdict, replace

import pytest

from mlperf_train.backends.health import Health
from mlperf_train.commands.qualify import command
from mlperf_train.commands.qualify.cluster import Cluster, Failure
from mlperf_train.commands.qualify.readings import peer_limits, reading
from mlperf_train.commands.qualify.request import Request, read_system
from mlperf_train.commands.qualify.stages import training
from mlperf_train.commands.qualify.workloads import Workload, benchmarks
from mlperf_train.config.load import load_config
from mlperf_train.config.registry import families
from mlperf_train.parallel.bandwidth import COLLECTIVES
from mlperf_train.settings import Settings


def steady(kind, unit, value):
    return reading(kind, unit, [value * share for share in (0.99, 1, 1.01)])


def healthy(task, subject, speed=1.0):
    arguments, rate = task.arguments, steady("device", "TFLOP/s", 700 * speed)
    if task.name == "count":
        ports = {"rdma": [50] * 8, "infiniband": 8}
        return {"device": "cuda", "model": "H100", "devices": 8, "domain": None, "memory_gib": 79, **ports}
    if task.name == "inventory":
        host = {} if subject.device else {"driver": "580", "memory_gib": 2016 - (subject.nodes == ("n1",))}
        return {"host": host, "device": {"PCIe width": 16}, "health": asdict(Health()), "unread": None}
    if task.name == "compute":
        return {"readings": {"bf16 matmul": rate}, "left_out": {}}
    if task.name == "correctness":
        return {"runs": [[2.0, 1.0], [2.0, 1.0001]], "wrong_sums": 0, "precision": "bfloat16"}
    if task.name == "network":
        readings = {f"{name} {arguments['where']}": steady("network", "GB/s", 380 * speed) for name in COLLECTIVES}
        readings[f"all-reduce latency {arguments['where']}"] = steady("latency", "us", 30)
        return {"readings": readings, "over_tcp": False}
    if task.name == "training":
        rate = steady("training", "samples/s", 40_000 * speed * len(subject.nodes) ** 0.9)
        return {"readings": {arguments["figure"]: rate}, "finite": True}
    if task.name == "storage":
        return {"readings": {"read rate": steady("storage", "GB/s", 20 * speed)}}
    state = {"errors": {}, "throttled": 0, "causes": [], "celsius": 70}
    return {"readings": {"sustained matmul": rate}, "quarters": [rate, rate], **state}


@pytest.fixture
def inspect(tmp_path, monkeypatch):
    """Run some stages on four nodes. `change` may return another outcome for a task and a subject."""
    monkeypatch.setattr(command, "write_qualification", lambda *_: None)

    def run(stages, change=lambda *_: None, nodes=4, **asked):
        cluster = Cluster([f"n{index}" for index in range(nodes)])
        cluster.measure = lambda task, subjects: {each: change(task, each) or healthy(task, each) for each in subjects}
        request = Request(tmp_path, Settings(datadir=tmp_path), tuple(stages.split()), minutes=1)
        return command.inspect(replace(request, **asked), cluster)

    return run


def errors(result):
    return [(each.node, each.rank, each.message) for each in result.findings if each.severity == "error"]


def changed(name, node, device=None, speed=1.0, **fields):
    def change(task, subject):
        if task.name == name and node in (*subject.nodes, None) and device in (subject.device, None):
            return healthy(task, subject, speed) | fields

    return change


def test_a_healthy_cluster_passes_and_a_stage_that_did_not_run_is_skipped(inspect):
    result = inspect("inventory compute correctness network soak", system=read_system("DGXH100"))
    assert result.passed and not result.exclude and [each.severity for each in result.findings] == ["note"]
    assert [stage.name for stage in result.stages if stage.status != "passed"] == ["storage", "training"]
    assert len(result.links) == 4 + 6


THROTTLED = {"throttled": 0.5, "causes": ["heat"]}
DRIFT = {"quarters": [steady("device", "TFLOP/s", 700), steady("device", "TFLOP/s", 560)]}


@pytest.mark.parametrize(
    ("stage", "change", "rank", "words"),
    [
        ("compute", changed("count", "n2", devices=7), None, "has 7 x H100, and should have 8 x H100"),
        ("inventory", changed("inventory", "n2", 0, host={"driver": "570", "memory_gib": 2016}), None, "driver is 570"),
        ("inventory", changed("inventory", "n2", 0, host={"driver": "580", "memory_gib": 1952}), None, "memory_gib"),
        ("inventory", changed("inventory", "n2", 3, health={"errors": {"bad rows": 2}}), 19, "2 bad rows"),
        ("compute", changed("compute", "n2", 3, speed=0.85), 19, "595 TFLOP/s, against 700 from its peers"),
        ("compute", changed("compute", "n2", 3, left_out={"fp8": "it crashed"}), 19, "has no fp8"),
        ("correctness", changed("correctness", "n2", 3, runs=[[2.0, 1.05]] * 2), 19, "differ by 5.00%"),
        ("correctness", changed("correctness", "n2", 3, runs=[[float("nan"), 1]] * 2), 19, "not finite"),
        ("correctness", changed("correctness", "n2", 3, wrong_sums=1), 19, "exact matmul"),
        ("storage", changed("storage", "n2", speed=0.3), None, "read rate is 6 GB/s"),
        ("soak", changed("soak", "n2", 3, **THROTTLED), 19, "throttled for 50% of the time, by heat"),
        ("soak", changed("soak", "n2", 3, **DRIFT), 19, "in the last quarter"),
        ("soak", changed("soak", "n2", 3, errors={"memory errors": 1}), 19, "1 memory errors under load"),
    ],
)
def test_a_fault_names_its_node_and_rank(inspect, stage, change, rank, words):
    result = inspect(stage, change)
    [(node, found_rank, message)] = errors(result)
    assert (node, found_rank, result.exclude, result.passed) == ("n2", rank, "n2", False) and words in message


def test_a_narrow_link_of_one_device_is_named(inspect):
    def change(task, subject):
        if task.name == "inventory" and subject == (("n2",), 3):
            return healthy(task, subject) | {"device": {"PCIe width": 8}}

    assert errors(inspect("inventory", change)) == [("n2", 19, "device 3: PCIe width is 8, and 16 on 31 of 32")]


def test_two_nodes_that_differ_fail_without_blaming_either(inspect):
    result = inspect("inventory", changed("inventory", "n1", 0, host={"driver": "570", "memory_gib": 2016}), nodes=2)
    assert errors(result) == [(None, None, "driver is 580 on n0, and 570 on n1; neither has a majority")]


def test_a_device_that_every_node_lacks_fails_only_with_a_system(inspect):
    change = changed("count", None, devices=7)
    result = inspect("inventory compute", change, system=read_system("DGXH100"))
    assert result.exclude == "n0,n1,n2,n3" and [stage.status for stage in result.stages[:2]] == ["failed", "incomplete"]
    assert inspect("inventory", change).passed


@pytest.mark.parametrize("bad", [Failure("it did not finish", timed_out=True), None])
def test_a_suspect_that_recovers_is_not_blamed(inspect, bad):
    times = []

    def change(task, subject):
        if task.name == "compute" and subject == (("n2",), 3) and not times:
            times.append(1)
            return bad or healthy(task, subject, 0.2)

    result = inspect("compute", change)
    assert result.passed and {figure.value for figure in result.figures} == {700}


def test_drift_that_does_not_recur_is_only_a_warning(inspect):
    drift = changed("soak", "n2", 3, **DRIFT)
    result = inspect("soak", lambda task, each: task.arguments.get("seconds") == 600 and drift(task, each), minutes=10)
    assert result.passed and [each.rank for each in result.findings if each.severity == "warning"] == [19]


def test_a_soak_says_if_it_could_not_watch_the_devices(inspect):
    result = inspect("soak", changed("soak", "n2", celsius=0))
    assert result.passed and "8 device(s) gave no temperature" in result.findings[0].message


def test_a_suspect_is_cleared_if_its_healthy_peer_slows_down_too(inspect):
    seen = set()

    def change(task, subject):
        slow = (task.name, subject) in seen or subject == (("n2",), 3)
        seen.add((task.name, subject))
        return healthy(task, subject, 0.8 if slow else 1)

    assert inspect("compute", change).passed


@pytest.mark.parametrize(("stage", "speed", "source"), [("compute", 0.6, "data sheet"), ("network", 0.5, "data sheet")])
def test_a_cluster_that_is_slow_everywhere_fails_its_data_sheet_and_excludes_no_node(inspect, stage, speed, source):
    result = inspect(stage, changed(stage, None, speed=speed))
    [(_, _, message)] = errors(result)
    assert source in message and "fail alike" in message and not result.exclude


@pytest.mark.parametrize(("stage", "count"), [("compute", 1), ("network", 9)])
def test_a_baseline_shows_what_has_slowed_down_everywhere(inspect, stage, count):
    earlier, change = inspect(stage), changed(stage, None, speed=0.75)
    assert inspect(stage, change).passed and inspect(stage, baseline=earlier).passed
    found = errors(inspect(stage, change, baseline=earlier))
    assert len(found) == count and all("from the baseline" in message for _, _, message in found)


def test_nvlink_between_nodes_must_exist_and_be_used(inspect):
    def rack(domains):
        return lambda task, each: changed("count", None, model="GB200", domain=domains.get(each.nodes[0]))(task, each)

    joined = dict.fromkeys(("n0", "n1", "n2", "n3"), "a")
    assert "no two nodes share" in inspect("inventory", rack({})).findings[0].message
    assert inspect("inventory", rack(joined | {"n2": None})).exclude == "n2"
    assert any("of an NVLink domain is 380 GB/s" in each[2] for each in errors(inspect("network", rack(joined))))


def test_every_registered_benchmark_is_trained():
    assert {name.partition("/")[0] for configs in benchmarks().values() for name in configs} == set(families())


def test_tcp_fails_only_where_rdma_is_installed(inspect):
    tcp, no_rdma = changed("network", None, over_tcp=True), changed("count", None, rdma=[], infiniband=0)
    assert "6 of 6 pairs" in errors(inspect("network", tcp))[0][2]
    result = inspect("network", lambda *asked: tcp(*asked) or no_rdma(*asked))
    assert result.passed and "use TCP" in result.findings[0].message
    down = changed("count", None, rdma=[])
    assert "subnet manager" in errors(inspect("network", lambda *asked: tcp(*asked) or down(*asked)))[0][2]


def test_a_precision_that_fails_once_is_tried_again(inspect):
    first = iter([changed("compute", None, left_out={"fp8": "a stale file handle"})])

    def change(task, subject):
        return subject == (("n2",), 3) and next(first, healthy)(task, subject)

    assert inspect("compute", change).passed
    result = inspect("compute", changed("compute", None, left_out={"fp4": "it needs Blackwell"}))
    assert result.passed and result.stages[1].note == "no fp4: it needs Blackwell"


def test_a_loss_that_is_not_finite_fails_a_node_only_if_its_peers_differ(inspect, monkeypatch):
    monkeypatch.setattr(training, "benchmarks", lambda: {"bert": []})
    monkeypatch.setattr(training, "workload", lambda _, __, nodes: Workload("bert", "", [], nodes))
    assert inspect("training", changed("training", "n2", finite=False)).exclude == "n2"
    result = inspect("training", changed("training", None, finite=False))
    assert result.passed and "not finite" in result.findings[0].message


@pytest.mark.parametrize(("model", "covered"), [("H100", "matmuls, memory and NVLink are"), ("Gaudi2", "matmuls are")])
def test_the_note_claims_only_the_data_sheets_that_exist(inspect, model, covered):
    assert covered in inspect("compute", changed("count", None, model=model)).findings[-1].message


def test_storage_is_held_against_the_need_of_each_benchmark(inspect):
    result = inspect("storage", changed("storage", None, speed=0.1))
    # NVIDIA's H100 entries train on about 7,000 images a second on each GPU, and a decoded image has 150 kB.
    [finding] = (each for each in result.findings if "resnet needs" in each.message)
    assert result.passed and finding.severity == "warning" and finding.measured == 8 and 25 < finding.expected < 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "device", "count"), [("H100", "cuda", 8), ("GB200", "cuda", 4), ("Gaudi2", "hpu", 8)]
)
def test_training_uses_loadable_configs_on_one_node_and_on_all_sound_ones(inspect, model, device, count):
    memory = {"H100": 79, "GB200": 185, "Gaudi2": 0}[model]
    sizes = set()

    def change(task, subject):
        if task.name == "count":
            return healthy(task, subject) | {"model": model, "device": device, "devices": count, "memory_gib": memory}
        settings = load_config(task.arguments["config"], None, task.arguments["assignments"]).settings
        assert (settings.dgxnnodes, settings.dgxngpu, settings.device) == (len(subject.nodes), count, device)
        assert not settings.mini and settings.layout(len(subject.nodes) * count)
        sizes.add(len(subject.nodes))
        return healthy(task, subject, 0.5 if subject.nodes == ("n2",) else 1)

    result = inspect("training", change, nodes=5)
    assert result.exclude == "n2" and sizes == {1, 4}
    one, four = (each for each in result.scaling if each.config == "resnet")
    assert (one.efficiency, four.efficiency) == (
        1,
        round(4**-0.1, 3),
    ) and four.projected_minutes < one.projected_minutes
    assert {"bert", "bridgetower", "llama2_70b_lora"} <= {each.config for each in result.scaling}
    assert "llama31_405b on 1 node(s) does not fit" in result.stages[5].note


def test_the_measured_spread_widens_the_threshold():
    def least(values, samples=(1,)):
        peers = [{"rate": reading("device", "", [value * share for share in samples])} for value in values]
        return peer_limits(peers, on_cpu=False)["rate"].least

    assert least([100] * 8) == least([100] * 7 + [10]) == 90
    assert least([100] * 4 + [50] * 4) == 90 and least([100] * 8, (0.85, 1, 1.15)) == pytest.approx(85)
    assert least([90, 92, 94, 96, 98, 98, 100, 102]) == pytest.approx(85)
    assert least([100] * 8, (0.1, 1, 2)) == pytest.approx(80)


@pytest.mark.parametrize(
    ("name", "model", "devices"),
    [
        ("DGXH100", "H100", 8),
        ("dgx-b200", "B200", 8),
        ("GB200x72", "GB200", 4),
        ("H100x1", "H100", 1),
        ("4xH200", "H200", 4),
    ],
)
def test_a_systems_name_gives_each_nodes_devices(name, model, devices):
    assert asdict(read_system(name)) == {"name": name, "model": model, "devices": devices}
