"""The manual matches the product: its commands run, and its links, paths, flags and names exist."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlperf_train.cli import main as train_main
from mlperf_train.config.load import load_config, shipped_configs
from mlperf_train.score.cli import main as score_main
from tests.support.helpers import FAMILIES, ROOT, batch_and_layout, settings_of
from tests.support.made_logs import write_set

PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "CHANGELOG.md", "docs/*.md", "benchmarks/*/README.md")
    for path in ROOT.glob(pattern)
)
TASK_PAGES = [f"docs/{name}.md" for name in ("train", "cluster", "tune", "hardware", "score", "results", "own")]
COMMANDS = {
    **dict.fromkeys(("run", "prepare", "plan", "bench", "doctor", "qualify", "sweep", "new"), train_main),
    **dict.fromkeys(("check", "compare", "accept", "published", "report", "pack"), score_main),
}
# The manual also names these flags of Slurm, NVIDIA's code, MLCommons' checker and perf/throughput.py.
OTHER_PROGRAMS_FLAGS = {
    *("-N", "--account", "--partition", "--gpus-per-node", "--gpus-per-task", "--segment", "--exclude"),
    *("--packed_samples", "--use_transformer_engine2", "--use_cuda_graph", "--rcp-bert-train-samples", "--profile"),
    *("--lr", "--epochs", "--warmup-epochs"),
}
OWN_PAGE, EVERY_MINI = "docs/own.md", "mlperf-train run '*/mini'"
ACTIVATE = "source .venv/bin/activate"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<!\S)--?[A-Za-z][\w-]*")


def read(page):
    return (ROOT / page).read_text()


def prose(page):
    return CODE_BLOCK.sub("", read(page))


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def shell_blocks(page):
    """Return the commands of each shell block, without prompts and comments."""
    return [
        [re.sub(r"^\$ |\s+#.*", "", line) for line in text.replace("\\\n", "").splitlines()]
        for language, text in CODE_BLOCK.findall(read(page))
        if language in ("sh", "bash", "console", "yaml")
    ]


def shell_lines(page):
    return [line for block in shell_blocks(page) for line in block]


def commands_to_run():
    """Return the README's commands and each task page's first ones, each only once."""
    lines = [line for line in shell_lines("README.md") if line != ACTIVATE and not line.startswith("make ")]
    lines += [line for page in TASK_PAGES if page != OWN_PAGE for line in shell_blocks(page)[0]]
    lines += [" && ".join(shell_blocks(OWN_PAGE)[0])]  # Its second command needs the first.
    lines.remove(EVERY_MINI)  # test_mini.py trains each of them, and test_suite.py checks the pattern.
    slow = ("mlperf-train", "mlperf-score report")
    return [pytest.param(line, marks=[pytest.mark.slow] * line.startswith(slow)) for line in dict.fromkeys(lines)]


@pytest.mark.parametrize("command", commands_to_run())
def test_a_command_of_the_readme_or_the_top_of_a_task_page_runs(command, tmp_path):
    assert command.startswith(("mlperf-train ", "mlperf-score "))
    for folder in ("logs/examples", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    activated = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", command], cwd=tmp_path, env=activated, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("page", TASK_PAGES)
def test_a_task_page_starts_with_a_command(page):
    _title, *introduction = read(page).partition("```sh\n")[0].strip().split("\n\n")
    assert len(introduction) <= 1


def test_the_make_targets_of_the_readme_install_what_they_need():
    assert shell_blocks("README.md")[0] == ["make demo", "make test"] and ACTIVATE in shell_lines("README.md")
    for command in {text for text in shell_lines("README.md") + code_spans("README.md") if text.startswith("make ")}:
        # A real run would start this test suite again.
        recipe = subprocess.check_output([*command.split(), "--dry-run", "--always-make"], cwd=ROOT, text=True)
        assert ".venv/bin/python -m pip install" in recipe, command


def test_the_readme_shows_a_real_score(ask, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert f"```text\n{ask('logs/examples/resnet_mini').out}```" in read("README.md")


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", PAGES)
def test_paths_of_the_repository_exist(page):
    folders = r"\.ci|benchmarks|configs|docs|logs/examples|mlperf_train|perf|scripts|slurm|tests"
    words = {word for text in code_spans(page) + shell_lines(page) for word in text.rstrip(")").split()}
    paths = {word for word in words if re.fullmatch(rf"({folders})/.*|.+/.+\.py", word)}
    paths -= {path for path in paths if re.search(r"[<*{]|NAME|BENCHMARK|SYSTEM|^my_", path)}  # Placeholders.
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "mlperf_train" / path).exists()] == []


def test_flags_exist_in_the_commands_that_they_are_shown_with(capsys):
    accepted = {}
    for name, main in COMMANDS.items():
        with pytest.raises(SystemExit):
            main([name, "--help"])
        options = re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
        accepted[name] = set(FLAG.findall(" ".join(options)))
    any_flag = OTHER_PROGRAMS_FLAGS.union(*accepted.values())

    unknown = []
    for page in PAGES:
        for text in code_spans(page) + shell_lines(page):
            if shown := re.search(rf"(?:^|mlperf[-_](?:train|score) )({'|'.join(COMMANDS)}) (.*)", text):
                allowed, arguments = accepted[shown[1]], shown[2]
            elif shown := re.search(r"mlperf-score (.*)", text):
                allowed, arguments = accepted["check"], shown[1]  # Scoring and checking share one parser.
            elif text.startswith("-") and not text.startswith("- "):
                allowed, arguments = any_flag, text
            else:
                continue
            unknown += [(page, text, flag) for flag in FLAG.findall(arguments) if flag not in allowed]
    assert unknown == []


def test_the_known_speed_ups_come_with_commands_that_reproduce_them(ask):
    manual, reference = read("docs/results.md"), read("docs/reference.md")
    rows = re.findall(r"\| (\d\.\d\d) \| `(.+)` \|", manual)
    assert [speedup for speedup, _ in rows] == ["2.21", "2.64", "2.25", "2.51", "2.58"]
    for speedup, arguments in rows:
        found = ask("compare", *arguments.split(), "--json").json
        assert f"{found['speedup']:.2f}" == speedup and found["interval"][0] < found["speedup"] < found["interval"][1]
        assert found["throughput_ratio"] * found["convergence_ratio"] == pytest.approx(found["speedup"])
    assert [field for field in (*found, *found["a"]) if f"`{field}`" not in reference] == []
    command, shown = re.search(r"\$ mlperf-score (.+?)\n(.+?)```", manual, re.DOTALL).groups()
    assert ask(*command.split()).out == shown


def test_every_json_field_of_a_score_is_documented(tmp_path, score):
    manual = read("docs/reference.md").partition("## JSON fields")[2] + read("docs/results.md")
    _, [result] = score(write_set(tmp_path, change=lambda log: log.drop("seed")))
    fields = [*result, *result["runs"][0], *result["findings"][0], *result["convergence"]]
    assert [field for field in fields if f"`{field}`" not in manual] == []


def test_every_rule_is_documented():
    source = "".join(
        path.read_text() for part in ("rules", "score") for path in (ROOT / "mlperf_train" / part).rglob("*.py")
    )
    rules = set(re.findall(r'(?:error\(|warning\(|yield |return )\s*\(?\s*"([a-z-]+)",', source))
    rules -= {"score", "status"}  # These are a JUnit case and a field of a system file.
    manual = read("docs/reference.md").partition("## Rules")[2].partition("\n## ")[0]
    assert len(rules) > 20 and [rule for rule in rules if f"`{rule}`" not in manual] == []


def test_the_example_of_the_python_api_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(dict(CODE_BLOCK.findall(read("docs/score.md")))["python"], {})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_is_documented(family):
    settings = read("docs/reference.md").partition("## Settings")[2].partition("\n## ")[0]
    manual = settings + read("docs/tune.md") + read(f"benchmarks/{family}/README.md")
    assert [name for name in settings_of(family, {}).names() if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("name", [name for name in shipped_configs() if not name.endswith("/mini")])
def test_a_shipped_config_is_as_documented(name):
    batch, layout = batch_and_layout(load_config(name).settings)
    assert f"| `{name}` | {layout.world_size} | {batch} |" in read("docs/reference.md")
