"""Each extra is enough by itself, though the tests' environment has them all."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
SERVES = {
    "": "llmv_rl llmv_rl.service.client",
    "local": "llmv_rl.backends.local.backend",
    "grpo": "llmv_recipes.grpo_math llmv_recipes.sample_rollouts llmv_rl.trainers.process_grpo",
    "server": "llmv_rl.backends.served.server",
    "gemini": "llmv_rl.backends.served.gemini",
    "service": "llmv_rl.service.server",
    "cli": "llmv_rl.analysis llmv_recipes.runs.comparison",
    "sb3": "llmv_rl.trainers.sb3 llmv_rl.trainers.gym_wrapper",
    "fetch": "llmv_envs.fetch",
    "libero": "llmv_recipes.dsrl_libero",
}


def requirements(name, extra):
    if name == PROJECT["name"]:
        return map(Requirement, PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"])
    listed = map(Requirement, metadata.requires(name) or [])
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": extra})]


def installed_by(extra):
    seen, waiting = set(), {(PROJECT["name"], ""), (PROJECT["name"], extra)}
    while waiting:
        seen.add(wanted := waiting.pop())
        for each in requirements(*wanted):
            waiting |= {(canonicalize_name(each.name), more) for more in ("", *each.extras)} - seen
    return {name for name, _ in seen}


def import_with_only(extra, modules):
    installed = installed_by(extra)
    owners = metadata.packages_distributions()
    hidden = [module for module, names in owners.items() if installed.isdisjoint(map(canonicalize_name, names))]
    hidden = [module for module in hidden if module not in sys.stdlib_module_names]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import {', '.join(modules.split())}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("extra", SERVES)
def test_an_extra_installs_all_that_its_modules_import(extra):
    result = import_with_only(extra, SERVES[extra])
    assert result.returncode == 0, result.stderr


def test_the_other_extras_are_really_hidden():
    assert ".[cli]" in import_with_only("server", "llmv_rl.analysis").stderr
