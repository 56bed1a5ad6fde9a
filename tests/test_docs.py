"""The manual says what the product does."""

import re

import pytest

from mlperf_train.config.load import load_config, shipped_configs
from tests.support.helpers import FAMILIES, ROOT, batch_and_layout, settings_of
from tests.support.made_logs import write_set


def test_the_manual_shows_the_known_speed_ups_with_commands_that_give_them(ask):
    manual = (ROOT / "docs/results.md").read_text()
    rows = re.findall(r"\| (\d\.\d\d) \| `(.+)` \|", manual)
    assert [speedup for speedup, _ in rows] == ["2.21", "2.64", "2.25", "2.51", "2.58"]
    for speedup, arguments in rows:
        found = ask("compare", *arguments.split(), "--json").json
        assert f"{found['speedup']:.2f}" == speedup and found["interval"][0] < found["speedup"] < found["interval"][1]
        assert found["throughput_ratio"] * found["convergence_ratio"] == pytest.approx(found["speedup"])
    assert [field for field in (*found, *found["a"]) if f"`{field}`" not in manual] == []
    command, shown = re.search(r"\$ mlperf-score (.+?)\n(.+?)```", manual, re.DOTALL).groups()
    assert ask(*command.split()).out == shown


def test_the_manual_names_every_field_and_rule_and_its_example_runs(tmp_path, score, monkeypatch):
    manual = (ROOT / "docs/scoring.md").read_text()
    _, [result] = score(write_set(tmp_path, change=lambda log: log.drop("seed")))
    fields = [*result, *result["runs"][0], *result["findings"][0], *result["convergence"]]
    assert [field for field in fields if f'"{field}"' not in manual] == []
    source = "".join(
        path.read_text() for part in ("rules", "score") for path in (ROOT / "mlperf_train" / part).glob("*.py")
    )
    rules = set(re.findall(r'(?:error\(|warning\(|yield |return )\s*\(?\s*"([a-z-]+)",', source)) - {
        "score"
    }  # A JUnit case.
    assert (
        len(rules) > 20 and [rule for rule in rules if f"`{rule}`" not in (ROOT / "docs/checking.md").read_text()] == []
    )
    monkeypatch.chdir(ROOT)
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_is_documented(family):
    manual = (ROOT / "docs/settings.md").read_text() + (ROOT / "benchmarks" / family / "README.md").read_text()
    assert [name for name in settings_of(family, {}).names() if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("name", [name for name in shipped_configs() if not name.endswith("/mini")])
def test_a_shipped_config_is_as_documented(name):
    batch, layout = batch_and_layout(load_config(name).settings)
    assert f"| `{name}` | {layout.world_size} | {batch} |" in (ROOT / "docs/configs.md").read_text()
