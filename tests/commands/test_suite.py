"""`mlperf-train run` with several configs."""

import pytest

from mlperf_train.cli import main
from mlperf_train.commands import suite
from mlperf_train.score import score
from tests.support.helpers import FAMILIES


def scoped(family, settings):
    return [f"--set={family}:{name}={value}" for name, value in settings.items()]


@pytest.mark.slow
def test_each_config_gets_its_own_folders_and_a_row_and_a_failure_stops_no_other(tiny, tmp_path, capfd):
    lines = (f"export {name}={value}\n" for name, value in (tiny["llama31"] | {"TARGET": 99}).items())
    (mine := tmp_path / "mine.sh").write_text(f"export BENCHMARK=llama31\n{''.join(lines)}")
    places = [f"--logdir={tmp_path}/logs", f"--set=SAVE_DIR={tmp_path}/saved", "--runs=3"]
    own = scoped("bert", {"DATADIR": tmp_path / "nowhere"}) + scoped("resnet", tiny["resnet"] | {"NEXP": 1})
    assert main(["run", "bert", str(mine), "resnet", *places, *own]) == 2
    out, err = capfd.readouterr()
    [reached], rows = score(tmp_path / "logs/mine"), [line.split() for line in out.splitlines()[2:4]]
    assert rows[0][:5] == ["llama31_custom", "3", "of", "3", f"{reached.minutes:.3f}"]
    assert rows[1][:5] == ["resnet_custom", "0", "of", "1", "-"] and out.endswith("1 of 2 sets have a valid score\n")
    assert "nowhere" in err and "mlperf-train: bert ended with status 2" in err and "Traceback" not in err
    assert [len(list((tmp_path / "saved" / name).rglob("config.json"))) for name in ("mine", "resnet")] == [3, 1]


def test_a_pattern_stands_for_the_shipped_configs_that_match(monkeypatch, tmp_path):
    trained = []
    monkeypatch.setattr(suite, "_train", lambda member, *_: trained.append(member) or (0, []))
    assert main(["run", "resnet/mini", f"--logdir={tmp_path}", "--set", "bert:SEED=5", "*/mini", "--set=SEED=1"]) == 0
    seeds = {member.name: member.settings.seed for member in trained}
    assert len(trained) == len(FAMILIES) and trained[0].name == "resnet/mini"
    assert seeds == {f"{family}/mini": 5 if family == "bert" else 1 for family in FAMILIES}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bert/tiny"], "there is no config bert/tiny"),
        (["*/tiny"], "no shipped config matches */tiny"),
        (["bert/mini", "--set=WD=0"], "bert/mini: bert has no setting WD"),
        (["bert/mini", "--set=llama31:SEED=1"], "names none of the configs"),
        (["bert/mini", "--set=DATADIR=/data"], "cannot share one DATADIR. Give each its own, as in --set bert/mini:"),
        (["bert/mini", "--set=TARGET=0.5"], "cannot share one TARGET"),
        (["bert/GB200x64"], "needs a launcher"),
        (["bert", "--config=mine.sh"], "--config goes with one benchmark"),
    ],
)
def test_a_mistake_is_refused_before_anything_trains(arguments, words, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(["run", "resnet/mini", *arguments]) == 2
    assert words in capfd.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", ["run resnet/mini bert/mini --rnus=1", "plan resnet/mini --json bert/mini"])
def test_a_word_that_no_argument_takes_is_refused(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert f"unrecognized arguments: {words.split()[-1]}" in capsys.readouterr().err
