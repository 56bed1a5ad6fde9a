"""The official tier and its logs. A million image files would take minutes to list, so the splits only have sizes."""

import hashlib
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from mlperf_train.benchmarks.retinanet import benchmark, weights
from mlperf_train.benchmarks.retinanet.open_images import CLASSES
from mlperf_train.benchmarks.retinanet.shard import CocoImages
from mlperf_train.commands.prepare import prepare
from mlperf_train.config.load import shipped_configs
from mlperf_train.data.split import Split
from mlperf_train.engine import run as engine_run
from mlperf_train.errors import InputError
from mlperf_train.score import check
from tests.benchmarks import test_official_format as official
from tests.commands.test_plan_nodes import choose
from tests.support.coco import write_backbone
from tests.support.helpers import settings_of

CONFIGS = [name for name in shipped_configs() if name.startswith("retinanet") and "mini" not in name]


class Hollow(CocoImages):
    def own_files(self):
        return [self.path]

    files = own_files


class ScriptedOverlap(nullcontext):
    """Each result arrives a step after its evaluation."""

    step = None

    def __init__(self, world, keeps_weights):
        super().__init__(self)

    def start(self, stepper, batches, step):
        self.step, self._quality, self._answers = step, stepper.evaluate(batches)["mAP"], iter([False, True])

    def is_ready(self):
        return next(self._answers)

    def result(self):
        self.step = None
        return self._quality

    def restore_weights(self):
        pass


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    path = write_backbone(tmp_path_factory.mktemp("backbone") / weights.BACKBONE, (3, 4, 6, 3), 32)
    yield path, hashlib.sha256(path.read_bytes()).hexdigest()
    path.unlink()


@pytest.fixture
def places(backbone, tmp_path, monkeypatch):
    splits = []
    for count in (1_170_301, 24_781):
        (path := tmp_path / str(count)).touch()
        splits.append(Split([Hollow(path, count, SimpleNamespace(build=lambda: None), range(count), None)]))
    monkeypatch.setattr(benchmark, "find_splits", lambda _: (*splits, CLASSES, 700))
    monkeypatch.setattr(weights, "BACKBONE_SHA256", backbone[1][:8])
    monkeypatch.setitem(official.QUALITIES, "retinanet", (0.33, 0.3401))
    return {"DATADIR": tmp_path, "MODEL": backbone[0].parent}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_the_log_passes_mlcommons_checker(places, tmp_path, monkeypatch, name):
    version = "5.0.0" if name.endswith("DGXB200") else ""
    if "Gaudi" not in name:
        monkeypatch.setattr(engine_run, "can_overlap", lambda *_: True)
        monkeypatch.setattr("mlperf_train.engine.overlapped.OverlappedEvaluation", ScriptedOverlap)
    log = official.scripted_log(name, places | {"MLPERF_RULESET": version}, 3, tmp_path / "result_0.txt", monkeypatch)
    verdict = official.official_checker(log)
    assert verdict.returncode == 0 and "SUCCESS" in verdict.stderr, verdict.stderr
    stated = [log.value(key) for key in ("submission_benchmark", "submission_division", "ruleset")]
    assert stated == ["retinanet", "closed", version or "5.1.0"]
    assert [finding.rule for finding in check(log.path, strict=True)[0].runs[0].findings] == ["cache-clear"]
    assert [record.metadata["epoch_num"] for record in log.all("eval_accuracy")] == [1, 2, 3, 4]


@pytest.mark.slow
def test_another_checkpoint_of_the_same_name_or_a_changed_model_is_custom(places, monkeypatch):
    monkeypatch.setattr(weights, "BACKBONE_SHA256", "7cdf4587")
    changes = {"TRAINABLE_BACKBONE_LAYERS": 4, "IMAGE_SIZE": 640, "ANCHOR_SIZE": 16, "FLIP": 0}
    spec = prepare(settings_of("retinanet", places | changes), 8, thorough=False).spec
    causes = ["trained_stages", "image_size", "anchor_size", "checkpoint", "FLIP"]
    assert (spec.name, [departure.trait for departure in spec.departures]) == ("retinanet_custom", causes)


@pytest.mark.parametrize(
    ("name", "nodes", "batch", "epochs"), [("DGXH100", 8, 256, 4), ("GB200x72", 16, 256, 4), ("GB200x72", 128, 1024, 6)]
)
def test_plan_chooses_the_batch_of_mlperfs_entries_and_expects_their_epochs(name, nodes, batch, epochs):
    choice = choose(f"retinanet/{name}", nodes)
    assert choice.settings.batchsize * nodes * choice.settings.dgxngpu == batch
    assert choice.samples_to_converge == pytest.approx(epochs * 1_170_301, rel=1e-3)


def test_nvidias_config_is_read(from_file):
    text = "BATCHSIZE=4 EVALBATCHSIZE=32 LR=0.000085 WARMUP_EPOCHS=0 DGXNGPU=8 BACKBONE_DIR=/torch-home EXTRA_PARAMS="
    config = from_file("retinanet", text + "'--jit --lr 0.0002 --warmup-factor=0.01 --image-size 800 800 --dali-eval'")
    settings = config.settings
    assert (settings.batch_sizes(), settings.model) == ((4, 4, 32), "/torch-home")
    assert (settings.lr, settings.warmup_factor) == (0.0002, 0.01) and "--jit, --dali-eval" in " ".join(config.notes)
    with pytest.raises(InputError, match="--backbone in EXTRA_PARAMS"):
        from_file("retinanet", text + "'--backbone resnet50'")
