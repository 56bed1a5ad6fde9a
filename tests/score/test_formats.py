"""Each format contains the result, and escapes text from users' logs."""

import csv
import io
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from mlperf_train.score.cli import main
from mlperf_train.score.formats import FORMATS
from tests.support.made_logs import SCORE, SCORE_WITHOUT_THE_FASTEST, write_set

NAMES = [
    "=cmd()",
    " @SUM(A1);=1+1",
    "<img src=x onerror=alert(1)> [a](http://b.test) ![c](d) **e** _f_ `g` | h",
    "\x1b[2J\x9b1m\r\n  time to train: 0\n::error::mine\u2028\ud800\0]]>",
]


@pytest.fixture
def output(capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, capsys.readouterr().out

    return run


@pytest.fixture
def one_broken(tmp_path):
    return write_set(tmp_path / "a,b:100%", change=lambda log: log.set("lora_rank", 8))


def test_csv(one_broken, output):
    [row] = csv.DictReader(io.StringIO(output(one_broken, "--format", "csv")[1]))
    assert (row["path"], float(row["minutes"]), row["passed"]) == (str(one_broken), SCORE_WITHOUT_THE_FASTEST, "false")
    assert "result_0.txt:16: lora_rank is 8; expected 16" in row["findings"]
    assert list(row)[14:18] == ["estimate_minutes", "energy_joules", "runs", "findings"]  # Programs read by position.


def test_markdown(one_broken, output):
    page = MarkdownIt().enable("table").render(output("check", one_broken, "--format", "markdown")[1])
    assert page.count("<td") == 8 and ">16.875</td>" in page and "<li>error: result_0.txt:16: lora_rank is 8" in page


@pytest.mark.parametrize(("command", "status"), [([], 0), (["check"], 1)])
def test_junit_and_github_fail_when_the_command_does(one_broken, output, command, status):
    found, text = output(*command, one_broken, "--format", "junit")
    root = ElementTree.fromstring(text)
    assert (found, root.get("tests"), root.get("failures")) == (status, "11", str(status))
    file = str(one_broken / "result_0.txt").replace("%", "%25").replace(",", "%2C").replace(":", "%3A")
    wanted = f"::{'error' if status else 'warning'} file={file},line=16,title=bad-value::lora_rank is 8; expected 16"
    assert output(*command, one_broken, "--format", "github")[1].startswith(wanted)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "key", ["submission_benchmark", "submission_division", "lora_rank", "status", "reason", "file"]
)
def test_a_logged_name_stays_text(tmp_path, output, score, key, name):
    def change(log):
        log.find("run_stop")["metadata"] |= {"status": "aborted", key: name}

    file = name.replace("/", "").replace("\0", "").replace("\ud800", "") + "{}.log" if key == "file" else "{}.log"
    write_set(tmp_path, [SCORE], change, name=file, **{key: name})
    texts = {form: output("check", tmp_path, "--format", form)[1] for form in FORMATS}
    assert all(line.isprintable() for text in texts.values() for line in text.split("\n"))
    assert not any(line.lstrip().startswith(("time to train", "::")) for line in texts["text"].splitlines())
    assert "\n::error::" not in texts["github"] and ElementTree.fromstring(texts["junit"]).get("tests") == "2"
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(texts["csv"]), delimiter=delimiter) for cell in row]
        assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)
    tokens = MarkdownIt().enable("table").parse(texts["markdown"])
    assert {child.type for token in tokens for child in token.children or []} <= {"text"}
    assert key != "submission_benchmark" or score(tmp_path)[1][0]["benchmark"] == name


def test_output_that_cannot_be_written(one_broken):
    command = [sys.executable, "-m", "mlperf_train.score.cli", one_broken]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    if sys.platform == "linux":
        done = subprocess.run(["bash", "-c", '"$@" >/dev/full', "-", *command], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (2, "mlperf-score: cannot write the result: No space left on device\n")
