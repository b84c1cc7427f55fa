"""Write one HTML page of a run: its curves, its groups side by side, and the verifier's worst misrankings."""

import argparse
from pathlib import Path

from .inspection import page_of


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="a recipe's run folder")
    parser.add_argument("--output", type=Path, help="an .html file; default: inspect.html in the run's folder")


def run(args: argparse.Namespace) -> int:
    output = args.output or args.folder / "inspect.html"
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--output must end in .html, and {output} does not")
    page = page_of(args.folder)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")
    print(f"Wrote {output}")
    return 0
