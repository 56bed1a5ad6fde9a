"""Find the code that a set's runs used, and copy it into a submission."""

import configparser
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path

from mlperf_train.errors import InputError, NoAnswer, reading
from mlperf_train.host.source import DIGEST_KEY, PACKAGE, read_source, source_digest, without_secrets
from mlperf_train.mllog.records import Log
from mlperf_train.rules.findings import shown
from mlperf_train.rules.rulesets import is_ours

_DISTRIBUTION = "mlperf-train"


@dataclass(frozen=True)
class Code:
    package: Path
    files: dict[str, bytes]

    @cached_property
    def digest(self) -> str:
        return source_digest(self.files)

    @property
    def name(self) -> str:
        """MLCommons' rules call this the implementation's ID."""
        return f"mlperf_train_{self.digest}"

    @property
    def version(self) -> str:
        match = re.search(rb'__version__ = "([\w.+]+)"', self.files["__init__.py"])
        return match[1].decode() if match else "unknown"

    @property
    def logs_its_digest(self) -> bool:
        return "host/source.py" in self.files

    def write(self, folder: Path) -> list[str]:
        """Write the package with its requirements and licence. Return the files from which a secret was withheld."""
        requirements, licence = _metadata(self.package.parent)
        files = {f"mlperf_train/{name}": content for name, content in self.files.items()}
        files["requirements.txt"] = "".join(f"{line}\n" for line in requirements).encode()
        files |= {"LICENSE": licence.encode()} if licence else {}
        public = {name: without_secrets(name, content) for name, content in files.items()}
        for name, content in public.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return [name for name in files if public[name] != files[name]]


def read_code(folder: Path) -> Code:
    """`folder` is the package, or holds it, as a clone and site-packages do."""
    package = folder / "mlperf_train" if (folder / "mlperf_train").is_dir() else folder
    if not {"__init__.py", "settings.py"} <= (files := read_source(package)).keys():
        raise InputError(f"{folder} holds no code of mlperf-train; give a clone, or its installed mlperf_train folder")
    return Code(package.absolute(), files)


def code_that_ran(logs: Sequence[Log], given: Code | None) -> Code | None:
    """Return None for another program's logs, and for older ones of ours unless their code is `given`."""
    first, digest = logs[0], logs[0].value(DIGEST_KEY)
    if other := next((log for log in logs if log.value(DIGEST_KEY) != digest), None):
        raise NoAnswer(f"{first.path} and {other.path} come from different code, and a result must come from one")
    if digest is not None:
        candidates = [*filter(None, [given]), read_code(PACKAGE)]
        if code := next((code for code in candidates if code.digest == digest), None):
            return code
        found = f"{first.path} ran code with the digest {shown(digest)}"
        remedy = "give the code that ran with --code DIR, or pack in the job's own environment"
        raise NoAnswer(f"{found}, and {candidates[0].package} has {candidates[0].digest}; {remedy}")
    if not (given and is_ours(first)):
        return None
    if given.logs_its_digest or given.version != first.value("software")["mlperf_train"]:
        why = "which logs a digest of itself" if given.logs_its_digest else f"which is version {given.version}"
        raise NoAnswer(f"{first.path} was not written by the code in {given.package}, {why}")
    return given


def _metadata(parent: Path) -> tuple[list[str], str | None]:
    """Return the requirements for training and the licence, from the clone or the installation around the package."""
    with reading(f"the requirements in {parent}"):
        setup, licence = configparser.ConfigParser(interpolation=None), parent / "LICENSE"
        setup.read(parent / "setup.cfg", encoding="utf-8")
        if setup.get("metadata", "name", fallback="") == _DISTRIBUTION:
            text = f"{setup['options']['install_requires']}\n{setup['options.extras_require']['train']}"
            return list(filter(None, text.splitlines())), licence.read_text("utf-8") if licence.exists() else None
        # A bare copy of the package has no metadata of its own, so that of the installed release stands in.
        found = [*distributions(name=_DISTRIBUTION, path=[str(parent)]), *distributions(name=_DISTRIBUTION)]
        if not found:
            raise InputError(f"neither a setup.cfg nor an installation states the requirements of the code in {parent}")
        lines = (re.sub(r"; extra == .train.$", "", line) for line in found[0].requires or ())
        text = found[0].read_text("licenses/LICENSE") or found[0].read_text("LICENSE") or ""
        return [line for line in lines if "extra ==" not in line], text
