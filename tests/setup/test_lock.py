import tomllib
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def test_the_lock_pins_every_dependency_within_its_bounds():
    """If this fails, run `make lock`. A line that names a package index would not parse."""
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for wanted in map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values())):
        versions = [
            exact.version for pin in pins if pin.name == canonicalize_name(wanted.name) for exact in pin.specifier
        ]
        assert versions and all(version in wanted.specifier for version in versions), wanted
