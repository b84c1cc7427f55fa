"""Says whether a run can start here, one line a check: `llmv doctor RECIPE [ITS FLAGS]`."""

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
    if list(argv) in (["-h"], ["--help"]):
        print(__doc__, f"The recipes are {' and '.join(RECIPES)}.", sep="\n")
        return 0
    if not argv or argv[0] not in RECIPES:
        fail(f"name a recipe, {' or '.join(RECIPES)}, and then its flags")
    package, class_name = RECIPES[argv[0]]
    # Only this recipe's, since the other's extra need not be installed.
    settings_class = getattr(import_module(f"llmv_recipes.{package}.settings"), class_name)
    checks = import_module(f"llmv_recipes.{package}.checks").checks
    settings, run = open_run(settings_class, read_flags(settings_class, argv[1:]))
    errors = 0
    for finding in findings(checks(settings, run.path)):
        print(finding, flush=True)
        if finding.status == "error":
            errors += 1
    print(f"The run cannot start: {errors} of the checks failed." if errors else "The run can start.")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
