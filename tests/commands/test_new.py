"""`mlperf-train new` writes a package that installs, and trains as it stands."""

import configparser
import re
import shlex
import subprocess
import sys
from fnmatch import fnmatch

import pytest

from mlperf_train.cli import main
from tests.support.helpers import ROOT

pytestmark = pytest.mark.usefixtures("isolated")


def test_the_printed_command_reaches_the_target_in_each_run(capsys, tmp_path, score):
    assert main(["new", "My-model"]) == 0
    command = shlex.split(re.search(r"mlperf-train (run .*)", capsys.readouterr().out)[1])
    assert len((tmp_path / command[1]).read_text().splitlines()) < 60 and main(command) == 0
    [result] = score(*tmp_path.glob("logs/My-model/*"))[1]
    assert [run["status"] for run in result["runs"]] == ["success"] * 3 and result["minutes_unscaled"] > 0


@pytest.mark.slow
def test_pip_installs_it_and_commands_then_know_its_name(train, tmp_path):
    main(["new", "json"])  # The name of a library must hide neither that library nor the benchmark.
    options = "--no-deps", "--no-build-isolation", "--no-index", "--quiet", "--target", tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "./json"], check=True)
    [metadata] = tmp_path.glob("site/*.dist-info/METADATA")
    assert "Requires-Dist" not in metadata.read_text() and "Name: json_benchmark" in metadata.read_text()
    sys.path.append(str(tmp_path / "site"))
    result = train("json", {"NEXP": 1})
    assert result.status == 0 and "export BENCHMARK=json\n" in (result.logdir / "config_0.sh").read_text()


@pytest.mark.parametrize(
    "name", ["", "a b", "../up", "a.py", "9lives", "ResNet", "ssd", "mask", "a_mini", "é", "a" * 65]
)
def test_a_bad_name_is_refused(name, capsys, tmp_path):
    assert main(["new", name]) == 2 and "the name " in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_nothing_is_overwritten(capsys, tmp_path):
    main(["new", "mine"])
    (file := tmp_path / "mine/mine_benchmark.py").write_text("my work")
    assert main(["new", "mine"]) == 2 and "ever overwritten" in capsys.readouterr().err
    assert file.read_text() == "my work"


def test_the_wheel_takes_the_templates():
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    patterns = ["*.py", *config["options.package_data"]["*"].split(", ")]
    files = [path.name for path in (ROOT / "mlperf_train/commands/new").iterdir() if path.is_file()]
    assert [name for name in files if not any(fnmatch(name, pattern) for pattern in patterns)] == []
