"""The `llmv` command. It imports only the subcommand that is chosen."""

import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module

from ..errors import VerifierError, needs_extra
from ..flags import Parser

# Each command's module, and its line in `llmv --help`.
COMMANDS = {
    "rollouts": ("llmv_recipes.sample_rollouts", "Sample completions from a policy and label them, for an audit."),
    "audit": ("llmv_rl.cli.audit", "Measure a verifier on labelled attempts, and say whether to train on it."),
    "rank": ("llmv_rl.cli.rank", "Rank each task's attempts."),
    "progress": ("llmv_rl.cli.progress", "Score the progress of one attempt, step by step."),
    "serve": ("llmv_rl.cli.serve", "Serve a reward over HTTP."),
    "doctor": ("llmv_recipes.runs.doctor", "Say whether a recipe's run can start on this machine."),
    "sweep": ("llmv_recipes.runs.sweep", "Run a W&B sweep file's grid here, with no account."),
    "report": ("llmv_recipes.runs.report", "Compare runs by what each needs to reach a target."),
    "inspect": ("llmv_recipes.runs.inspect", "Write one HTML page of a run's curves and rollouts."),
}
# These take a recipe's own flags, and parse them themselves.
PROGRAMS = ("rollouts", "doctor")


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0; 1 if an audited verifier should not be used or a sweep's run fails; 2 on error; 130 on Ctrl-C."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        return _dispatch(argv)
    except (ValueError, OSError, ModuleNotFoundError, VerifierError) as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _dispatch(argv: Sequence[str]) -> int:
    parser = Parser(prog="llmv", description="Try a verifier before training on it, and see whether it helped.")
    subcommands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        subcommands.add_parser(name, help=summary)
    name, flags = parser.parse_args(argv[:1]).command, argv[1:]

    module_name, _ = COMMANDS[name]
    if name in PROGRAMS:
        return subprocess.run([sys.executable, "-m", module_name, *flags]).returncode
    with needs_extra("cli"):
        command = import_module(module_name)
    parser = Parser(prog=f"llmv {name}", description=command.__doc__)
    command.add_flags(parser)
    return command.run(parser.parse_args(flags))
