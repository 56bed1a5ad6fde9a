"""`prepare --download`, and what `prepare`, `run` and `plan` make of published checksums."""

import json
import os
import shutil
from dataclasses import replace
from functools import partial

import pytest

from mlperf_train.benchmarks.bert import sources as bert
from mlperf_train.benchmarks.llama31 import sources as llama31
from mlperf_train.benchmarks.llama31.benchmark import Llama31Benchmark
from mlperf_train.commands.prepare import prepare as prepare_run
from mlperf_train.config.registry import sources_of
from mlperf_train.data.conversion import Conversion, Part, conversion_folder
from mlperf_train.download.published import among, compare, compute_checksums, raw_files
from mlperf_train.interface.sources import Source
from mlperf_train.rules import facts
from tests.support.helpers import settings_of
from tests.support.mirrored import TRAIN, md5, publish_bert, publish_c4, write

C4 = "llama-3-1-8b-preprocessed-c4-dataset"


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def c4(tiny, mirror):
    return publish_c4(mirror, tiny["llama31"]["DATADIR"])


@pytest.fixture
def job(tiny, tmp_path):
    return tiny["llama31"] | {"DATADIR": tmp_path / "data"}


@pytest.fixture
def official(c4, job, monkeypatch):
    """Declare the small files and model to be the official ones, and return settings that aim at their target."""
    source = replace(llama31.C4["8b"], checksums={name: md5(content) for name, content in c4.items()})
    monkeypatch.setitem(llama31.C4, "8b", source)
    monkeypatch.setattr(Llama31Benchmark, "rules_traits", lambda self: self.traits() | counts_of(self))
    monkeypatch.setattr(facts, "_ROWS", [replace(row, target=9.0, ruleset=None) for row in facts._ROWS])
    return job | {"TARGET": ""}


def counts_of(benchmark):
    return {"training samples": len(benchmark.inputs.train), "evaluation samples": len(benchmark.inputs.evaluation)}


@pytest.fixture
def prepare(train):
    return partial(train, command="prepare")


@pytest.fixture
def plan(train):
    def run(name, settings, *arguments):
        result = train(name, settings, *arguments, "--json", command="plan")
        fields = json.loads(result.out)
        found = {(each["severity"], each["rule"]): each["message"] for each in fields["findings"]}
        return result.status, fields["benchmark"], found

    return run


def test_a_mirrors_small_files_train_in_the_custom_tier_once_a_target_is_set(c4, job, prepare, train):
    first = prepare("llama31", job | {"TARGET": ""}, "--download")
    assert first.status == 1 and "not the published file" in first.err and "set TARGET" in first.err
    assert "ODC-By" in first.err and "LICENSE.txt" in first.err and " free" in first.err
    assert prepare("llama31", job, "--download").status == 0
    log = train("llama31", job | {"TARGET": 9}).log()
    assert (log.value("submission_benchmark"), log.value("verified_files")["data"]) == ("llama31_custom", "different")


def test_bert_trains_on_the_folders_that_a_download_fills(tiny, mirror, prepare, plan, train, tmp_path):
    publish_bert(mirror, tmp_path / "scratch")
    settings = tiny["bert"] | {"DATADIR": tmp_path / "text", "MODEL": tmp_path / "weights", "TARGET": 1e-9}
    prepare("bert", settings | {"TARGET": ""}, "--download").assert_refused("results_text.tar.gz", "set TARGET")
    assert prepare("bert", settings, "--download").status == 0
    settings["DATADIR"] = settings["DATADIR"].rename(tmp_path / "moved")
    assert plan("bert", settings, "--require-inputs")[:2] == (0, "bert_custom")
    states = train("bert", settings).log().value("verified_files")
    assert (states["data"], states["weights"]) == ("different", "different")


@pytest.mark.parametrize("model", ["weights", "text/weights", "text"])
def test_berts_download_is_verified_on_a_node_with_another_cache(tiny, mirror, prepare, tmp_path, monkeypatch, model):
    publish_bert(mirror, tmp_path / "scratch")
    for name in ("_WIKIPEDIA", "_CHECKPOINT"):
        source = getattr(bert, name)
        served = {
            path: md5((mirror.root / "files" / source.hosted.name / path).read_bytes()) for path in source.checksums
        }
        monkeypatch.setattr(bert, name, replace(source, checksums=served))
    settings = tiny["bert"] | {"DATADIR": tmp_path / "text", "MODEL": tmp_path / model, "PACKED_ROWS": 1}
    assert prepare("bert", settings, "--download").status == 0
    monkeypatch.setenv("MLPERF_TRAIN_CACHE", str(tmp_path / "another cache"))
    found = prepare_run(settings_of("bert", settings), 1, thorough=False)
    assert [*found.spec.verified.summary.values()] == ["verified", 2, "verified", 4] and found.fingerprint.verified
    assert not (tmp_path / "another cache").exists()


def test_a_dry_run_lists_the_files_and_writes_nothing(c4, job, prepare, mirror):
    [listed] = json.loads(prepare("llama31", job, "--download", "--dry-run", "--json").out)["downloads"]
    assert listed["files"] == {name: len(content) for name, content in c4.items()}
    assert listed["needed_bytes"] == sum(map(len, c4.values())) and listed["free_bytes"] > 0
    assert f"{TRAIN}.bin" in prepare("llama31", job, "--download", "--dry-run").out
    assert not job["DATADIR"].exists() and mirror.sent[f"{TRAIN}.bin"] == 2


def test_a_download_is_official_wherever_its_folder_moves(official, prepare, train, tmp_path, monkeypatch):
    monkeypatch.delattr("mlperf_train.download.published.compute_md5")  # No file may be read for its MD5 alone.
    assert prepare("llama31", official, "--download").status == 0
    monkeypatch.setenv("MLPERF_TRAIN_CACHE", str(tmp_path / "another cache"))
    log = train("llama31", official | {"DATADIR": official["DATADIR"].rename(tmp_path / "moved")}).log()
    assert log.value("submission_benchmark") == "llama31_8b" and log.first("data_fingerprint").metadata["verified"]
    assert log.value("verified_files") == {
        "data": "verified",
        "data_files": 4,
        "weights": "unknown",
        "weights_files": 0,
    }


def test_a_users_own_download_is_unverified_until_prepare_has_read_it(c4, official, prepare, train, plan, monkeypatch):
    monkeypatch.delattr("mlperf_train.download.published.compute_md5")  # No file may be read for its MD5 alone.
    before = snapshot(write(official["DATADIR"], c4))
    result = train("llama31", official)
    assert result.log().value("submission_benchmark") == "llama31_8b" and "by their names alone" in result.err
    assert result.log().value("verified_files")["data"] == "unverified"
    assert ("warning", "checksums") in plan("llama31", official)[2]
    assert json.loads(prepare("llama31", official, "--json").out)["verified_files"]["data"] == "verified"
    assert ("warning", "checksums") not in plan("llama31", official)[2] and snapshot(official["DATADIR"]) == before
    os.utime(official["DATADIR"] / f"{TRAIN}.bin", (1, 1))
    assert train("llama31", official).log().value("verified_files")["data"] == "unverified"


def test_files_that_were_present_are_verified_for_a_node_with_another_cache(c4, official, prepare, plan, monkeypatch):
    write(official["DATADIR"], c4)
    assert prepare("llama31", official, "--download").status == 0
    monkeypatch.setenv("MLPERF_TRAIN_CACHE", str(official["DATADIR"].with_name("another cache")))
    assert ("warning", "checksums") not in plan("llama31", official)[2]


def test_one_changed_token_is_never_official_whatever_the_folders_list_says(c4, official, prepare, train, plan):
    content = c4[f"{TRAIN}.bin"]
    files = c4 | {f"{TRAIN}.bin": bytes([content[0] ^ 1]) + content[1:]}
    listing = "".join(f"{md5(content)}  {name}\n" for name, content in files.items())
    write(official["DATADIR"], files | {f"{C4}.md5": listing.encode()})
    result = prepare("llama31", official, "--json")
    assert (result.status, json.loads(result.out)["tier"]) == (1, "custom") and f"{TRAIN}.bin" in result.err
    train("llama31", official).assert_refused(f"{TRAIN}.bin", "set TARGET")
    status, name, findings = plan("llama31", official)
    assert (status, name) == (1, "llama31_custom") and f"{TRAIN}.bin" in findings["error", "data"]
    assert train("llama31", official | {"TARGET": 9}).log().value("submission_benchmark") == "llama31_custom"


def test_run_and_plan_refuse_the_counts_that_prepare_refuses(tiny, prepare, train, plan):
    settings = tiny["resnet"] | {"TARGET": ""}
    assert prepare("resnet", settings).status == 1
    train("resnet", settings).assert_refused("1281167", "set TARGET")
    for flags in ([], ["--require-inputs"]):
        status, _, findings = plan("resnet", settings, *flags)
        assert status == 1 and "1281167" in findings["error", "data"]


@pytest.fixture
def raw(c4, official, monkeypatch, tmp_path):
    """Give the benchmark a published raw file, and a conversion of it into four parts."""

    def find_conversion(settings, datadir):
        if not (archive := datadir / "raw.tar").exists():
            return None
        parts = [Part(name, lambda path, content=content: path.write_bytes(content), 1) for name, content in c4.items()]
        return Conversion("unpack raw.tar", conversion_folder("test", datadir, [archive], ""), parts)

    monkeypatch.setattr(Llama31Benchmark, "find_conversion", staticmethod(find_conversion))
    monkeypatch.setitem(llama31.C4, "8b", Source("DATADIR", {"raw.tar": md5(b"raw")}))
    monkeypatch.setenv("MLPERF_TRAIN_CACHE", str(tmp_path / "cache"))
    write(official["DATADIR"], {"raw.tar": b"raw"})
    return official


def test_plan_reports_raw_data_and_follows_its_conversion(raw, prepare, train, plan, tmp_path):
    for flags in ([], ["--require-inputs"]):
        status, _, findings = plan("llama31", raw, *flags)
        assert status == 1 and "will unpack raw.tar" in findings["error", "data"]
    assert not (tmp_path / "cache").exists()
    assert prepare("llama31", raw).status == 0 and plan("llama31", raw)[:2] == (0, "llama31_8b")
    assert train("llama31", raw).log().value("verified_files")["data"] == "verified"


def test_a_wrong_raw_file_is_refused_before_it_is_converted(raw, prepare, train, tmp_path):
    write(raw["DATADIR"], {"raw.tar": b"cut"})
    prepare("llama31", raw).assert_refused("raw.tar", "set TARGET")
    assert not (tmp_path / "cache/test").exists()
    assert prepare("llama31", raw | {"TARGET": 9}).status == 0
    assert train("llama31", raw | {"TARGET": 9}).log().value("submission_benchmark") == "llama31_custom"


@pytest.mark.parametrize("built", [True, False])
def test_a_read_only_store_serves_what_it_has_and_leaves_the_rest_to_the_cache(raw, prepare, monkeypatch, built):
    (store := raw["DATADIR"] / ".mlperf-train").mkdir()
    if built:
        prepare("llama31", raw)
    access = os.access  # Permissions do not stop root.
    monkeypatch.setattr(os, "access", lambda path, mode: (path, mode) != (store, os.W_OK) and access(path, mode))
    assert json.loads(prepare("llama31", raw, "--json").out)["datadir"].startswith(str(store)) == built


def test_shares_of_a_conversion_add_up(raw, prepare, plan):
    assert prepare("llama31", raw, "--part", "1/2").status == 0 and plan("llama31", raw)[0] == 1
    assert prepare("llama31", raw, "--part", "0/2").status == 0 and plan("llama31", raw)[0] == 0


@pytest.mark.parametrize("share", ["2/2", "1", "-1/2", "0/0"])
def test_a_share_outside_its_count_is_refused(prepare, share):
    with pytest.raises(SystemExit, match="2"):
        prepare("llama31", {}, f"--part={share}")


@pytest.mark.parametrize("name", ["DATADIR", "MODEL"])
@pytest.mark.parametrize("value", ["", "/no/such/folder"])
def test_a_missing_input_stops_a_job_but_not_a_plan_on_a_laptop(tiny, plan, name, value):
    settings, rule = tiny["bert"] | {name: value}, {"DATADIR": "data", "MODEL": "weights"}[name]
    status, _, findings = plan("bert", settings)
    assert status == 0 and ("warning", rule) in findings
    status, _, findings = plan("bert", settings, "--require-inputs")
    assert status == 1 and findings["error", rule].startswith(name)


@pytest.mark.parametrize("family", ["resnet", "bert", "llama_lora", "llama31", "bridgetower"])
def test_plan_passes_usable_data_and_fails_an_empty_folder(tiny, plan, tmp_path, family):
    assert plan(family, tiny[family])[0] == plan(family, tiny[family], "--require-inputs")[0] == 0
    status, _, findings = plan(family, tiny[family] | {"DATADIR": tmp_path})
    assert status == 1 and str(tmp_path) in findings["error", "data"]


def test_plan_names_an_unset_submitter(plan):
    assert "MLPERF_SUBMITTER" in plan("resnet", {"DGXNGPU": 8})[2]["warning", "submitter"]
    assert ("warning", "submitter") not in plan("resnet", {"DGXNGPU": 8, "MLPERF_SUBMITTER": "Us"})[2]


@pytest.fixture
def listed(mirror, prepare, tmp_path, monkeypatch):
    """Return a function that gives the folders which a download of the benchmark would fill."""
    monkeypatch.chdir(tmp_path)

    def run(name, settings):
        settings = {"DATADIR": "data"} | settings
        for source in sources_of(settings_of(name, settings)):
            mirror.publish(source.hosted.name, dict.fromkeys(source.checksums, b"x"))
        result = prepare(name, settings, "--download", "--dry-run", "--json")
        return [each["folder"] for each in json.loads(result.out)["downloads"]] if result.out else result.err

    return run


@pytest.mark.parametrize("name", ["bert/DGXH100", "llama_lora/DGXH100", "llama31/GB200x512_405b"])
def test_model_must_name_a_folder_or_other_weights(listed, tiny, tmp_path, name):
    data = str(tmp_path / "data")
    assert listed(name, {"MODEL": "./weights"}) == [data, str(tmp_path / "weights")]
    assert "MODEL is not set. Set it to the folder" in listed(name, {})
    assert "write ./weights" in listed(name, {"MODEL": "weights"})
    for other in ("someone/model", tiny["bert"]["MODEL"], tiny["bert"]["MODEL"] / "model.safetensors"):
        assert listed(name, {"MODEL": other}) == [data]


def test_a_new_model_folder_is_filled_and_then_used(tiny, mirror, prepare, tmp_path, monkeypatch):
    lora = tiny["llama_lora"]
    weights, rows = ({path.name: path.read_bytes() for path in lora[name].iterdir()} for name in ("MODEL", "DATADIR"))
    reports, checkpoint = sources_of(settings_of("llama_lora", {}))
    small = replace(checkpoint, checksums={name: md5(content) for name, content in weights.items()})
    monkeypatch.setattr("mlperf_train.benchmarks.llama_lora.sources._CHECKPOINT", small)
    mirror.publish(reports.hosted.name, rows)
    mirror.publish(checkpoint.hosted.name, weights)
    monkeypatch.setenv("HOME", str(tmp_path))
    result = prepare("llama_lora", lora | {"DATADIR": "~/rows", "MODEL": "~/weights"}, "--download", "--json")
    states = {"data": "different", "data_files": 0, "weights": "verified", "weights_files": len(weights)}
    assert result.status == 0 and json.loads(result.out)["verified_files"] == states


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("resnet", ["--download"], "https://image-net.org"),
        ("bridgetower", ["--download"], "jmhessel/newyorker_caption_contest"),
        ("llama31", ["--download"], "DATADIR is not set"),
        ("llama31", ["--download", f"--set=DATADIR={__file__}"], "must be a folder"),
        ("llama31", ["--dry-run"], "go with --download"),
        ("llama31", ["--part", "0/2"], "DATADIR must be"),
    ],
)
def test_what_cannot_be_downloaded_is_explained(prepare, mirror, name, arguments, words):
    prepare(name, {}, *arguments).assert_refused(words)
    assert mirror.requests == []


def test_a_mini_downloads_nothing(prepare):
    assert prepare("llama31/mini", {}, "--download", "--dry-run").out == "there is nothing to download\n"


def state(found):
    compute_checksums([path for each in found for path in each.files])
    return compare(found).summary


def test_a_checkpoints_other_files_count_only_beside_its_weights(tmp_path):
    files = {"config.json": b"config", "tf1/w.index": b"index", "tf1/w-003.data": b"tensors"}
    source = Source("MODEL", {name: md5(each) for name, each in files.items()}, other_names={"w.data": md5(b"tensors")})
    hosted = write(tmp_path / "hosted", files | {"tf2/w.index": b"another", "own.pt": b"own"})
    flat = write(tmp_path / "flat", {"config.json": b"config", "w.index": b"index", "w.data": b"tensors"})
    for used, expected in {hosted / "tf1/w.index": 3, flat / "w.index": 3, hosted / "own.pt": 0}.items():
        summary = state([among(source, [used])])
        assert (summary["weights"], summary["weights_files"]) == ("verified" if expected else "unknown", expected)
    (flat / "config.json").unlink()
    assert state([among(source, [flat / "w.index"])])["weights"] == "partial"
    write(hosted, {"config.json": b"edited!"})
    assert state([among(source, [hosted / "tf1/w.index"])])["weights"] == "different"


def test_an_unpacked_archive_is_judged_by_its_list_if_that_is_the_published_one(tmp_path):
    listing = f"{md5(b'one')}  part-0\n{md5(b'two')}  part-1\n".encode()
    source = Source("DATADIR", {"md5.txt": md5(listing), "text.tar": md5(b"")}, unpacked=("md5.txt", "text"))
    root = write(tmp_path / "data", {"md5.txt": listing, "text/part-0": b"one", "text/part-1": b"two"})
    assert [state(raw_files([source], place))["data"] for place in (root, root / "text")] == ["verified"] * 2
    write(root, {"text/part-1": b"other"})
    assert state(raw_files([source], root))["data"] == "different"
    deeper = write(tmp_path / "deeper", {"md5.txt": listing, "text.tar": b"", "work/text/part-0": b"edited"})
    assert state(raw_files([source], deeper))["data"] == "different"
    write(root, {"md5.txt": listing.replace(md5(b"two").encode(), md5(b"other").encode()) + b"\n"})
    assert state(raw_files([source], root))["data"] == "different"
    assert state(raw_files([source], root / "text"))["data"] == "unknown"


def test_a_store_that_cannot_be_written_leaves_checksums_to_the_cache(tmp_path):
    folder = write(tmp_path / "data", {"file": b"content", ".mlperf-train/md5": b""})
    source = Source("DATADIR", {"file": md5(b"content")})
    assert state([among(source, [folder / "file"])])["data"] == "verified"
    shutil.rmtree(folder / ".mlperf-train")
    assert compare([among(source, [folder / "file"])]).summary["data"] == "verified"


def test_imagenets_checksums_are_torchvisions():
    from torchvision.datasets.imagenet import ARCHIVE_META

    assert sources_of(settings_of("resnet", {}))[0].checksums == dict(ARCHIVE_META.values())
