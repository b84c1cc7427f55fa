"""Imports run one way, and a layer is used through its face."""

import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "llmv_rl"
LAYERS = ["backends", "verifier", "rewards", "completions", "trainers", "service", "analysis", "cli"]
FILES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")


def height(name):
    """The plain modules lie under all the layers, but for the placebo, which is a reward model."""
    name = "rewards" if name == "placebo.py" else name
    return LAYERS.index(name) if (PACKAGE / name).is_dir() else -1


def faults(file, source):
    package, own = ".".join(["llmv_rl", *file.parent.parts]), file.parts[0]
    for node in ast.walk(ast.parse(source)):
        imported = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imported = [f"{module}.{alias.name}" for alias in node.names]
        for top, layer, *rest in (f"{name}.".split(".") for name in imported):
            if top in ("llmv_envs", "llmv_recipes") or (top == "llmv_rl" and layer and height(layer) > height(own)):
                yield f"line {node.lineno} imports upward"
            elif (top, layer) == ("llmv_rl", "verifier") and own != "verifier" and len(rest) > 2:
                yield f"line {node.lineno} goes behind the verifier's face"
        if isinstance(node, ast.Attribute) and node.attr in ("_scorer", "backend") and height(own) > height("verifier"):
            yield f"line {node.lineno} takes a verifier's {node.attr}"


def test_no_module_imports_upward_or_goes_behind_the_verifiers_face():
    assert [f"{file}: {fault}" for file in FILES for fault in faults(file, (PACKAGE / file).read_text())] == []


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("backends/served/trial.py", "from ...verifier import Verifier"),
        ("text.py", "from . import rewards"),
        ("cli/doctor.py", "import llmv_recipes.grpo"),
        ("rewards/model.py", "from ..verifier.reading import Reader"),
        ("analysis/auditing.py", "verifier.backend.read()"),
    ],
)
def test_each_kind_of_breach_is_seen(file, source):
    assert len(list(faults(Path(file), source))) == 1


def test_importing_the_package_loads_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, llmv_rl; assert 'torch' not in sys.modules"], check=True)


def check_no_circle(sources):
    """`sources` has each module's package and text. Imports in functions and for type checking count too."""
    imports = {}
    for name, (package, source) in sources.items():
        imports[name] = set()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                members = [f"{module}.{alias.name}" for alias in node.names]
                imports[name] |= {member if member in sources else module for member in members}
    TopologicalSorter(imports).prepare()


def test_there_is_no_import_circle():
    sources = {}
    for top, folder in (("llmv_rl", "llmv_rl"), ("llmv_envs", "envs"), ("llmv_recipes", "recipes")):
        for file in (PACKAGE.parent / folder).rglob("*.py"):
            parts = [top, *file.relative_to(PACKAGE.parent / folder).with_suffix("").parts]
            sources[".".join(parts).removesuffix(".__init__")] = ".".join(parts[:-1]), file.read_text()
    check_no_circle(sources)
    with pytest.raises(CycleError):
        check_no_circle(sources | {"llmv_rl.text": ("llmv_rl", "def late():\n    from . import trajectory")})
