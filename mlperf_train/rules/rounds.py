"""Choose the round that a run logs for."""

from mlperf_train.errors import InputError, SettingError
from mlperf_train.rules.facts import Facts
from mlperf_train.rules.rulesets import parse_version, rulesets_of

# Earlier rounds want other metadata on each block, and up to v2.1 a record for each initialised tensor.
_FIRST_ROUND = (4, 0)


def rounds_for(facts: Facts) -> list[str]:
    """Return the versions of the rulesets that our runs of this benchmark satisfy."""
    return [ruleset.version for ruleset in rulesets_of(facts.official_name) if ruleset.round >= _FIRST_ROUND]


def chosen_round(facts: Facts, asked: str) -> str | None:
    """Return the version that MLPERF_RULESET asks for, or else the benchmark's last. None if it is not MLPerf's."""
    if not asked:
        return facts.ruleset
    name, offered = facts.official_name, rounds_for(facts)
    try:
        version = parse_version(asked)
    except InputError:
        problem = "is not a round that the installed mlperf-logging knows"
    else:
        if version in offered:
            return version
        had_it = any(ruleset.version == version for ruleset in rulesets_of(name))
        problem = f"has older rules for {name} than these runs follow" if had_it else f"is a round without {name}"
    remedy = f"Choose from {', '.join(offered)}, or unset it" if offered else "It is not an MLPerf benchmark: unset it"
    raise SettingError(f"MLPERF_RULESET={asked} {problem}. {remedy}.", "MLPERF_RULESET")
