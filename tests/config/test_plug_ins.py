"""A broken plug-in gives one message that names it, and stops nothing else."""

import json
import os
import subprocess
import sys

import pytest

from mlperf_train.cli import main
from mlperf_train.config.load import load_config
from tests.support.helpers import make_benchmark
from tests.support.own_benchmarks import register, write_example
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("isolated")

SHORT = {"NEXP": 1, "MAX_STEPS": 2}


def method(signature, body):
    return f"class BENCHMARK(MyBenchmark):\n    def {signature}:\n        {body}"


def field(line):
    return f"class SETTINGS(MySettings):\n    {line}"


def facts(arguments):
    return field(f"facts = Facts({arguments})")


def samples(expression):
    return method("datasets(self)", f"return [{expression}] * 70, [{expression}] * 9")


def optimizer(arguments):
    return method("build_optimizer(self, model)", f"return torch.optim.SGD({arguments})")


def last_line(file):
    return f"{file}:{len(file.read_text().splitlines())}"


@pytest.mark.parametrize(
    ("addition", "cause"),
    [
        ("def broken(:", "SyntaxError"),
        ("import no_such_module", "No module named 'no_such_module'"),
        ("import sys; sys.exit(0)", "SystemExit: 0"),
        (field("def __post_init__(self): 1 / 0"), "ZeroDivisionError"),
        (method("__init__(self, settings)", "1 / 0"), "ZeroDivisionError"),
        (method("datasets(self)", "open('no_such_file')"), "no_such_file"),
        (method("model(self)", "return nn.Linear('a', 2)"), "TypeError"),
        (method("build_optimizer(self, model)", "return torch.optim.SGD([])"), "empty parameter list"),
        (method("learning_rate(self, step)", "raise SystemExit"), "SystemExit"),
        (method("stack(self, samples)", "1 / 0"), "ZeroDivisionError"),
        (method("sample_losses(self, model, batch)", "return batch['images']"), "KeyError: 'images'"),
        (method("sample_metrics(self, model, batch)", "return model(batch['targets'])"), "RuntimeError"),
        (method("build_metric(self, backend)", "open('no_such_file')"), "no_such_file"),
    ],
)
def test_an_exception_names_the_users_line(addition, cause, train, tmp_path):
    file = write_example(tmp_path, addition)
    train(str(file), SHORT).assert_refused("the benchmark ", f"failed at {last_line(file)}: ", cause)


@pytest.mark.parametrize(
    ("addition", "cause"),
    [
        ("del BENCHMARK", "must set BENCHMARK"),
        ("SETTINGS = MyBenchmark", "must set SETTINGS"),
        ("class BENCHMARK(Benchmark): pass", "lacks the method(s) datasets, model, sample_losses, sample_metrics"),
        ("class SETTINGS(Settings): pass", "must set `facts`"),
        (facts("'BERT', 'a', True, 1"), "belongs to a benchmark of MLPerf"),
        (facts("'minigo', 'a', True, 1"), "belongs to a benchmark of MLPerf"),
        (facts("'mine', 'a', True"), "target must be a finite number"),
        (facts("'mine', 'a', True, 1, official_name='bert'"), "may state only"),
        (field("facts: Facts = MySettings.facts"), "leave out its annotation"),
        (field("lr = 0.5"), "with an annotation"),
        (field("batchsize: int = 0"), "BATCHSIZE=0 must be at least 1"),
        (field("batch_size: int = 8"), "its own is batchsize"),
        (field("learning_rate: float = 0.1"), "its own is lr"),
        (field("epochs: int = 8"), "its own is numepochs"),
        (field("target: str = 'price'"), "has a setting target, of type float"),
        (field("path: str = 'data'"), "cannot be called path"),
        (field("layout: str = 'wide'"), "cannot be called layout"),
        (field("Depth: int = 2"), "lower-case"),
        (field("sizes: tuple = (1, 2)"), "must be a bool, int, float, str or Path"),
        (field("prompt: str = 'Q: '"), "must not start or end with a space"),
        (method("datasets(self)", "return [1, 2, 3]"), "must return the training set and the evaluation set"),
        (method("datasets(self)", "return iter([1]), [1]"), "must have `__len__`"),
        (method("datasets(self)", "return [1], []"), "the evaluation set is empty"),
        (method("datasets(self)", "part = super().datasets()[1]; return part, part.dataset"), "512 evaluation sample"),
        (samples("{'text': 'a'}"), "the field 'text' of a batch is a list"),
        (samples("(None, 1)"), "cannot be stacked"),
        (method("model(self)", "return nn.ReLU()"), "has weights to train"),
        (method("model(self)", "return nn.LazyLinear(3)"), "call the model once"),
        (method("sample_losses(self, *given)", "return super().sample_losses(*given).mean()"), 'reduction="none"'),
        (optimizer("model.parameters(), lr=0.5"), "the rate 0.5, and LR is 0.01"),
        (optimizer("model[0].parameters(), lr=0.01"), "leaves out 2.weight"),
    ],
)
def test_a_departure_from_the_interface_is_explained(addition, cause, train, tmp_path):
    train(str(write_example(tmp_path, addition)), SHORT).assert_refused("the benchmark ", "mine", cause)


def test_lists_of_numbers_stack_into_rows(tmp_path):
    benchmark = make_benchmark(str(write_example(tmp_path, samples("([0.5, 1.5], 2)"))), {})
    inputs, targets = benchmark.collate([{"split": "training", "indices": [0, 1, 2]}], None).values()
    assert (inputs.tolist(), str(inputs.dtype), targets.tolist()) == ([[0.5, 1.5]] * 3, "torch.float32", [2] * 3)


def test_an_error_in_a_neighbour_that_a_worker_calls_names_that_line(train, tmp_path):
    file = write_example(tmp_path, "import helper\n" + method("stack(self, samples)", "helper.fail()"))
    (helper := file.with_name("helper.py")).write_text("import sys\ndef fail():\n    sys.exit('no tiles')\n")
    result = train(str(file), SHORT | {"NUM_WORKERS": 1, "WARMUP_TRAIN_STEPS": 0})
    assert result.status == 2 and f"the benchmark mine failed at {helper}:3: SystemExit: no tiles" in result.err
    assert result.log().first("run_stop").metadata["status"] == "aborted" and "Traceback" not in result.err


SLOW_FILE = """
import time
class Rows:
    file = None
    def __len__(self):
        return 64
    def __getitem__(self, index):
        self.file = self.file or open(__file__)
        time.sleep(0.0002)
        return torch.zeros(2), 0
ROWS = Rows()
"""


def test_a_slow_data_set_gets_workers_and_opens_no_file_in_the_rank(train, tmp_path):
    file = write_example(tmp_path, SLOW_FILE + method("datasets(self)", "return ROWS, Rows()"))
    assert train(str(file), SHORT).log().value("data_loader")["workers"] >= 1
    assert sys.modules["mine_benchmark"].ROWS.file is None


@pytest.mark.slow
def test_an_error_on_one_rank_is_reported_once(tmp_path):
    body = "assert not torch.distributed.get_rank(), 'only here'; return super().sample_losses(*given)"
    file = write_example(tmp_path, method("sample_losses(self, *given)", body))
    result = run_ranks(2, str(file), SHORT, tmp_path / "run")
    assert result.status == 2 and "Traceback" not in result.err and result.err.count("the benchmark ") == 1
    assert f"{last_line(file)}: AssertionError: only here" in result.err


def test_broken_packages_stop_nothing_else(train, tmp_path, capsys):
    sys.path.insert(0, str(site := write_example(tmp_path, "print('loading')").parent))
    (site / "exits.py").write_text("raise SystemExit(3)")
    entries = [("mine", "mine_benchmark"), ("exits", "exits"), ("resnet", "exits"), ("other", "mine_benchmark")]
    for number, entry in enumerate([*entries, ("twice", "first"), ("twice", "second"), ("absent", "absent")]):
        register(site, *entry, package=f"package{number}")
    assert json.loads(train("mine", SHORT, "--json").out)["sets"]
    assert load_config("resnet").settings.facts.is_built_in
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--help"])
    train("exits", {}).assert_refused("the benchmark exits failed", "exits.py:1")
    train("other", {}).assert_refused("the benchmark other", "its facts call it mine")
    train("twice", {}).assert_refused("the benchmark twice", "first", "second", "uninstall one")
    train("absent", {}).assert_refused("the benchmark absent", "No module named 'absent'")
    train("nine", {}).assert_refused("Did you mean mine?")
    train("absent.py", {}).assert_refused(tmp_path / "absent.py", "no such file")


def test_a_configs_variables_are_exported_while_the_plug_in_loads_and_no_longer(tmp_path):
    file = write_example(tmp_path, "import os; SEEN = os.environ['OMP_NUM_THREADS']")
    (config := tmp_path / "config.sh").write_text("export OMP_NUM_THREADS=7\n")
    before = dict(os.environ)
    assert load_config(str(file), config).exports["OMP_NUM_THREADS"] == sys.modules["mine_benchmark"].SEEN == "7"
    assert dict(os.environ) == before


def test_without_torch_a_plug_in_asks_for_the_train_extra(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from mlperf_train.cli import main\n"
    program += "assert main(['new', 'mine']) == 0; sys.exit(main(['run', 'mine/mine_benchmark.py']))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 2 and "needs the train extra" in done.stderr, done.stderr
