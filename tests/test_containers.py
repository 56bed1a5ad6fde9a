"""The images' install step, run by the real pip against stubs that have the vendors' version strings."""

import os
import re
import subprocess
import sysconfig
import venv
import zipfile
from configparser import ConfigParser
from pathlib import Path

import pytest

from tests.support.helpers import ROOT

NVIDIAS, INTELS = "2.14.0a0+b2c75dd062.nv26.9.68203377", "2.11.0a0+git009b5f6"


def metadata(name, version, *requirements):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    return "\n".join([*lines, *(f"Requires-Dist: {each}" for each in requirements), ""])


class Image:
    """An environment with stubs of installed packages, and an index that has a newer torch and numpy."""

    def __init__(self, folder, **installed):
        venv.create(folder, symlinks=True)
        self.folder, [self.packages] = folder, folder.glob("lib/python*/site-packages")
        (self.packages / "pip").symlink_to(
            Path(sysconfig.get_path("purelib"), "pip")
        )  # Importing it would break Inductor.
        for name, version in installed.items():
            (info := self.packages / f"{name}-{version}.dist-info").mkdir()
            (info / "METADATA").write_text(metadata(name, version))
            (info / "RECORD").write_text(f"{info.name}/METADATA,,\n{info.name}/RECORD,,\n")
        self.publish("torch", "99")
        self.publish("numpy", "99")

    def publish(self, name, version, *requirements, files=None):
        info, wheel = f"{name}-{version}.dist-info", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        own = {f"{info}/METADATA": metadata(name, version, *requirements), f"{info}/WHEEL": wheel, f"{info}/RECORD": ""}
        with zipfile.ZipFile(self.folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
            for path, text in (own | (files or {})).items():
                archive.writestr(path, text)

    def run(self, *command, **variables):
        variables |= {"PATH": f"{self.folder}/bin:{os.defpath}", "PIP_CONFIG_FILE": os.devnull}
        variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.folder)}
        return subprocess.run(command, env=variables, cwd=self.folder, capture_output=True, text=True)

    def install(self, *arguments, **variables):
        return self.run(ROOT / "containers/install.sh", *arguments, **variables)

    def versions(self):
        return dict(path.stem.split("-") for path in self.packages.glob("*.dist-info"))


@pytest.mark.slow
@pytest.mark.parametrize("version", [NVIDIAS, INTELS])
def test_our_requirement_leaves_the_vendors_torch_and_keeps_the_images_constraints(tmp_path, version):
    (setup := ConfigParser()).read(ROOT / "setup.cfg")
    ours = re.findall(r"^(?:torch|numpy)\b.*", setup["options.extras_require"]["train"], re.MULTILINE)
    image = Image(tmp_path, torch=version, numpy="2.1.0")
    image.publish("ours", "1", *ours, "library")
    image.publish("library", "1")
    image.publish("library", "2")
    image.publish("library", "3", "numpy>=99")
    (constraints := tmp_path / "constraint.txt").write_text("library!=2")
    assert image.install("ours", PIP_CONSTRAINT=str(constraints)).returncode == 0
    assert image.versions() == {"torch": version, "numpy": "2.1.0", "ours": "1", "library": "1"}


@pytest.mark.slow
def test_the_build_fails_where_pip_alone_would_replace_torch(tmp_path):
    image = Image(tmp_path, torch=NVIDIAS)
    image.publish("library", "1", "torch>=2.14")  # An alpha comes before its release.
    result = image.install("library")
    assert result.returncode and "ResolutionImpossible" in result.stderr and image.versions() == {"torch": NVIDIAS}
    image.run("python3", "-m", "pip", "install", "library")
    assert image.versions()["torch"] == "99"


@pytest.mark.slow
def test_the_build_fails_if_a_package_overwrites_torch(tmp_path):
    image = Image(tmp_path, torch=INTELS)
    bundled = {f"library-1.data/purelib/torch-{INTELS}.dist-info/METADATA": metadata("torch", "99")}
    image.publish("library", "1", files=bundled)
    result = image.install("library")
    assert result.returncode and f"replaced the image's torch=={INTELS}" in result.stderr


def test_the_build_fails_in_an_image_without_torch(tmp_path):
    image = Image(tmp_path, torchvision="0.26.0")
    result = image.install("torch")
    assert result.returncode and "has no torch" in result.stderr and "torch" not in image.versions()


def test_an_image_gets_every_folder_that_the_package_links_to():
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    linked = {path.resolve().name for path in (ROOT / "mlperf_train").iterdir() if path.is_symlink()}
    assert linked and linked <= kept and all((ROOT / path).exists() for path in kept)
