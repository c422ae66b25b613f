"""Print the tests' requirements, with each lower bound in pyproject.toml as an exact version."""

import re
import tomllib
from pathlib import Path


def name(requirement):
    return re.match(r"[\w.-]+", requirement)[0]


project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
tools = extras.pop("dev")
declared = [*project["dependencies"], *(one for extra in extras.values() for one in extra)]
lowest = {name(one): one.replace(">=", "==") for one in declared if ">=" in one}
print(*lowest.values(), *(tool for tool in tools if name(tool) not in lowest), sep="\n")
