"""The requirements in setup.cfg."""

from configparser import ConfigParser

from packaging.requirements import Requirement

from tests.support.helpers import ROOT


def test_the_torch_of_nvidias_image_meets_the_requirement():
    (setup := ConfigParser()).read(ROOT / "setup.cfg")
    [torch] = [line for line in setup["options.extras_require"]["train"].split() if line.startswith("torch")]
    assert Requirement(torch).specifier.contains("2.9.0a0+50eac811a6.nv25.9", prereleases=True)
