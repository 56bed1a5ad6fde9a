"""Derive the table of published results from clones of MLCommons' results repositories."""

import re
import subprocess
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePosixPath

from mlperf_train.errors import InputError, note
from mlperf_train.host.writing import write_file
from mlperf_train.rules.findings import NO_SCORE
from mlperf_train.rules.rulesets import parse_version
from mlperf_train.score.entries import entry_of, round_number
from mlperf_train.score.inputs.files import absolute
from mlperf_train.score.published.table import Round, read_file, table_text
from mlperf_train.score.sets import groups_under, result_set

_RUN = re.compile(r"[^/]+/results/[^/]+/[^/]+/result_[^/]*\.txt")


def rebuild_table(clones: list[Path], output: Path) -> list[Round]:
    """Write the rounds of `clones` to the table at `output`, keeping its other rounds. Return all of them."""
    if len(set(map(_round_of_clone, clones))) < len(clones):
        raise InputError("--rebuild takes one clone for each round")
    rounds = {each.name: each for each in read_file(output)} if output.exists() and output.stat().st_size else {}
    rounds |= {each.name: each for each in map(_rebuild_round, clones)}
    ordered = sorted(rounds.values(), key=lambda each: round_number(each.name))
    write_file(output, table_text(ordered).encode())
    return ordered


def _round_of_clone(clone: Path) -> str:
    if not clone.is_dir():
        raise InputError(f"{clone} is not a folder")
    if not (match := re.fullmatch(r"(?:training_results_)?(v\d+\.\d+)(?:-\w+)?", absolute(clone).name)):
        raise InputError(f"{clone} must be named after its round, as training_results_v5.1 is")
    return match[1]


def _rebuild_round(clone: Path) -> Round:
    name = _round_of_clone(clone)
    note(f"scoring {clone}")
    entries, left_out = [], _incomplete(clone)
    for group in groups_under([clone]):
        result = result_set(replace(group, published=True), parse_version(name), strict=False)
        parts = result.path.relative_to(clone).parts
        place = "/".join(parts)
        if len(parts) != 4 or parts[1] != "results" or place in left_out:
            continue
        if result.valid and not result.rules:
            left_out[place] = "not an MLPerf result"
        elif result.valid:
            entries.append(replace(entry_of(result), name=f"{name}/{parts[0]}/{parts[2]}/{result.benchmark}"))
        else:
            left_out[place] = next(f"no score ({each.rule})" for each in result.findings if each.effect == NO_SCORE)
    if not entries:
        raise InputError(f"{clone} holds no set with a score under <submitter>/results/<system>/<benchmark>")
    commit = _git(clone, "rev-parse", "HEAD").strip() or None
    return Round(name, f"mlcommons/training_results_{name}", commit, dict(sorted(left_out.items())), entries)


def _incomplete(clone: Path) -> dict[str, str]:
    """Return the sets for which the commit has logs that the working tree lacks."""
    missing = defaultdict(list)
    for file in filter(_RUN.fullmatch, _git(clone, "ls-tree", "-r", "-z", "--name-only", "HEAD").split("\0")):
        if not (clone / file).exists():
            missing[str(PurePosixPath(file).parent)].append(file)
    return {folder: f"{len(files)} of its logs were not at hand" for folder, files in missing.items()}


def _git(clone: Path, *arguments: str) -> str:
    """Return git's output, or an empty string if the folder is not a git clone."""
    if not (clone / ".git").exists():
        return ""
    try:
        output = subprocess.run(["git", "-C", clone, *arguments], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(f"git cannot read the commit of {clone}") from error
    return output.decode(errors="surrogateescape")
