"""The `llmv` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from .errors import VerifierError, needs_extra


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0, with 1 if an audited verifier should not be used, with 2 on an error, and 130 on Ctrl-C."""
    try:
        with needs_extra("cli"):
            from .commands import audit, progress, rank
        parser = _Parser(prog="llmv", description="Try a verifier before training on it.")
        subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
        for name, command in (("audit", audit), ("rank", rank), ("progress", progress)):
            subparser = subcommands.add_parser(name, help=command.__doc__, description=command.__doc__)
            command.add_flags(subparser)
            subparser.set_defaults(run=command.run)
        args = parser.parse_args(argv)
        return args.run(args)
    except (ValueError, OSError, ModuleNotFoundError, VerifierError) as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
