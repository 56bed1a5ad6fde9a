"""Carry out `mlperf-train run` for several configs. Each has its own processes, so none affects another."""

import json
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import filter as matching
from pathlib import Path

from mlperf_train.commands.outputs import open_logdir
from mlperf_train.config.load import benchmark_and_file, load_config, shipped_configs
from mlperf_train.errors import InputError, note, printable
from mlperf_train.host.child import call
from mlperf_train.host.signals import describe_exit
from mlperf_train.parallel.placement import launcher_placement, own_ranks
from mlperf_train.settings import Settings

_FOLDERS = ("save_dir", "checkpoint_dir")
_OF_ONE_BENCHMARK = ("datadir", "target")


@dataclass(frozen=True)
class _Member:
    name: str
    assignments: list[str]
    settings: Settings

    @property
    def folder(self) -> str:
        return self.name.replace("/", "_") if self.name in shipped_configs() else Path(self.name).stem


def is_suite(names: Sequence[str]) -> bool:
    return len(names) > 1 or ("*" in names[0] and not Path(names[0]).exists())


def run_suite(names: Sequence[str], assignments: Sequence[str], options: Namespace) -> int:
    """Check every config first, then train each, and print one table. A failure does not stop the others."""
    from mlperf_train.score.formats import as_json
    from mlperf_train.score.sets import score_so_far
    from mlperf_train.score.suite import as_table

    if options.config:
        raise InputError("--config goes with one benchmark. With several, name each file as a CONFIG.")
    if launcher_placement():
        raise InputError("several configs run one after another on this machine; under a launcher, give one")
    members = _members(_expanded(names), assignments)
    # A config that resumes finds its own logs again, which a new folder would prevent.
    resumes = any(member.settings.checkpoint_dir for member in members)
    logdir = members[0].settings.logdir or (None if resumes else open_logdir(None, "suite").absolute())
    statuses, folders = {}, []
    for number, member in enumerate(members, start=1):
        note(f"config {number}/{len(members)}: {member.name}")
        statuses[member.name], scored = _train(member, logdir, options.trace)
        folders += scored
    sets = [result for folder in folders for result in score_so_far(*sorted(folder.glob("result_*.txt")))]
    print(as_json(sets) if options.json else printable(as_table(sets)), flush=True)
    failed = {name: status for name, status in statuses.items() if status not in (0, 1)}
    for name, status in failed.items():
        note(f"mlperf-train: {name} {describe_exit(status)}; its messages above say why")
    return 2 if failed else max(statuses.values())


def _expanded(names: Sequence[str]) -> list[str]:
    found = []
    for name in names:
        if not (matches := matching(shipped_configs(), name) if is_suite([name]) else [name]):
            raise InputError(f"no shipped config matches {name}. They are: {', '.join(shipped_configs())}")
        found += matches
    return list(dict.fromkeys(found))


def _members(names: list[str], assignments: Sequence[str]) -> list[_Member]:
    """`--set BENCHMARK:NAME=VALUE` and `--set CONFIG:NAME=VALUE` apply to some of the configs, and win."""
    scopes = [each.partition("=")[0].rpartition(":")[0] for each in assignments]
    scoped = [(scope, each.removeprefix(f"{scope}:")) for scope, each in zip(scopes, assignments, strict=True)]
    shared, members, used = [each for scope, each in scoped if not scope], [], {""}
    for name in names:
        try:
            aliases = {name, name.partition("/")[0] if name in shipped_configs() else Path(name).stem}
            own = shared + [each for scope, each in scoped if scope in aliases]
            settings = load_config(*benchmark_and_file(name), own).settings
            own_ranks(settings.dgxnnodes, settings.dgxngpu)
            if unavailable := settings.unavailable():
                raise InputError(" ".join(unavailable))
        except InputError as fault:
            raise InputError(f"{name}: {fault}") from None
        used |= aliases
        members.append(_Member(name, own, settings))
    if unused := sorted({*scopes} - used):
        raise InputError(f"--set {unused[0]}:... names none of the configs: {', '.join(names)}")
    _require_separate(members)
    return members


def _require_separate(members: list[_Member]) -> None:
    for place, member in enumerate(members):
        for other in members[:place]:
            if other.folder == member.folder:
                raise InputError(f"{other.name} and {member.name} would share the folder {member.folder}; rename one")
            first, second = other.settings, member.settings
            if first.logdir != second.logdir:
                raise InputError(f"{other.name} and {member.name} differ in LOGDIR; give one folder with --logdir")
            for field in _OF_ONE_BENCHMARK if first.family != second.family else ():
                # Users' benchmarks may well read the same data, and aim at the same target.
                is_ours = first.facts.is_built_in or second.facts.is_built_in
                if is_ours and getattr(first, field) is not None and getattr(first, field) == getattr(second, field):
                    raise InputError(
                        f"{other.name} and {member.name} cannot share one {field.upper()}. Give each its own, as in "
                        f"--set {member.name}:{field.upper()}=..."
                    )


def _train(member: _Member, logdir: Path | None, trace: Path | None) -> tuple[int, list[Path]]:
    """Return the exit status, and the folders of the sets that the command scored."""
    places = {field.upper(): getattr(member.settings, field) for field in _FOLDERS} | {"LOGDIR": logdir}
    assignments = member.assignments + [f"{name}={parent / member.folder}" for name, parent in places.items() if parent]
    flags = [f"--set={each}" for each in assignments] + ([f"--trace={trace / member.folder}"] if trace else [])
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        status = call([sys.executable, "-m", "mlperf_train", "run", member.name, "--json", *flags], stdout=output)
        output.seek(0)
        printed = ("\n" + output.read()).rpartition('\n{\n  "sets"')  # A user's benchmark may print before it.
    sets = json.JSONDecoder().raw_decode((printed[1] + printed[2]).lstrip())[0]["sets"] if printed[1] else []
    return status if sets or status != 1 else 2, list(dict.fromkeys(Path(each["path"]) for each in sets))
