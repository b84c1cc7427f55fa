"""Says whether a run can start here, one line a check: `python -m llmv_recipes.runs.doctor RECIPE [ITS FLAGS]`."""

import sys
from collections.abc import Sequence
from importlib import import_module

from llmv_rl.errors import needs_extra

with needs_extra("grpo"):
    from llmv_recipes.runs.checks import findings
    from llmv_recipes.runs.console import fail
    from llmv_recipes.runs.settings import open_run, read_flags

# Each recipe's package, and its class of settings.
RECIPES = {"grpo_math": ("grpo", "GrpoSettings"), "dsrl_libero": ("dsrl", "Settings")}


def main(argv: Sequence[str]) -> int:
    if not argv or argv[0] not in RECIPES:
        fail(f"name a recipe, {' or '.join(RECIPES)}, and then its flags")
    package, kind = RECIPES[argv[0]]
    # Only this recipe's, since the other's extra need not be installed.
    flags, checks = (import_module(f"llmv_recipes.{package}.{name}") for name in ("settings", "checks"))
    settings_class = getattr(flags, kind)
    settings, run = open_run(settings_class, read_flags(settings_class, argv[1:]))
    errors = 0
    for finding in findings(checks.checks(settings, run.path)):
        print(finding, flush=True)
        errors += finding.status == "error"
    print(f"The run cannot start: {errors} of the checks failed." if errors else "The run can start.")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
