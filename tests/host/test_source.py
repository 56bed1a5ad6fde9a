"""The files that count as the package's source, and their digest."""

import shutil
import subprocess

import pytest

from mlperf_train.host.source import PACKAGE, read_source, source_digest, without_secrets
from tests.support.helpers import ROOT

TOKEN = "hf_" + "q7" * 17


@pytest.fixture
def package(tmp_path):
    for name in ("__init__.py", "ops/__init__.py", "ops/native.c", "ops/README.md", "slurm/run.sub"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("first\nsecond\n")
    return tmp_path


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs a clone")
def test_the_source_is_every_file_of_the_package_but_the_configs():
    listing = ["git", "ls-files", "mlperf_train", "benchmarks", "configs", "slurm"]
    names = [name for name in subprocess.check_output(listing, cwd=ROOT, text=True).split() if (ROOT / name).is_file()]
    wanted = {name.removeprefix("mlperf_train/") for name in names if "/config_" not in name or name.endswith(".py")}
    assert wanted - read_source(PACKAGE).keys() == set(), "add these to _DATA or _EXTRAS of host/source.py"


def test_nothing_in_the_shipped_source_is_taken_for_a_secret():
    assert [name for name, content in read_source(PACKAGE).items() if without_secrets(name, content) != content] == []


def test_a_digest_that_was_logged_stays_valid(package):
    """The value is from sha256sum, over each file's name, size and content."""
    assert source_digest(read_source(package)) == "aa8aea8c22e6565d"


def test_only_the_code_changes_the_digest(package):
    before = read_source(package)
    for name in (".env", "ops/.#native.c", "ops/token.txt", "ops/data/fetch.py", "configs/bert/config_mine.sh"):
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text("private")
    assert read_source(package) == before
    (package / "slurm/run.sub").write_text("#SBATCH --account=mine\n")
    (package / "ops/native.c").write_bytes(b"first\r\nsecond\r\n")
    digests = [source_digest(before), source_digest(read_source(package))]
    (package / "ops/native.c").write_text("first\n")
    digests.append(source_digest(read_source(package)))
    (package / "ops/native.c").rename(package / "ops/other.c")
    digests.append(source_digest(read_source(package)))
    assert digests[0] == digests[1] and len(set(digests)) == 3


@pytest.mark.parametrize(
    ("name", "line", "public"),
    [
        ("run.sub", "export WANDB_API_KEY=owl A=1", "export WANDB_API_KEY=withheld A=1"),
        ("run.sub", "DB_PASSWORD='quiet owl'", "DB_PASSWORD=withheld"),
        ("run.sub", "export HF_TOKEN=${HF_TOKEN:-}", "export HF_TOKEN=${HF_TOKEN:-}"),
        (
            "run.sub",
            "export https_proxy=http://me:owl@proxy.invalid",
            "export https_proxy=http://withheld@proxy.invalid",
        ),
        ("hub.py", f'login("{TOKEN}")', 'login("withheld")'),
        ("hub.py", 'os.environ["MY_SECRET"] = "0123456789abcdef"', 'os.environ["MY_SECRET"] = "withheld"'),
        ("hub.py", 'Tokenizer(unk_token="[UNK]")', 'Tokenizer(unk_token="[UNK]")'),
    ],
)
def test_a_typed_secret_is_withheld_and_the_copy_keeps_the_digest(name, line, public):
    assert without_secrets(name, line.encode()) == public.encode()
    assert source_digest({name: line.encode()}) == source_digest({name: public.encode()})
