"""Checks the grader on a MATH file: each solution must pass with its own answer, and fail with another's."""

import argparse
from pathlib import Path

from llmv_envs.math.grading import is_correct
from llmv_envs.math.problems import COLUMNS
from llmv_rl.tables import read_rows
from llmv_rl.text import last_box


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    rows = list(read_rows(parser.parse_args().file, COLUMNS, [("solution",), ("answer",)]))
    rejected, respaced, accepted, others = [], [], [], 0
    for row, following in zip(rows, rows[1:] + rows[:1], strict=True):
        solution, answer, other = row.values["solution"], row.values["answer"], following.values["answer"]
        if not is_correct(solution, answer):
            rejected.append(f"{row.place}: {answer}")
        # Equal strings pass without being parsed, so also try one that only math-verify can match.
        if not ((box := last_box(solution)) and is_correct(f"\\boxed{{\\displaystyle {box[1]}}}", answer)):
            respaced.append(f"{row.place}: {answer}")
        others += other != answer
        if other != answer and is_correct(solution, other):
            accepted.append(f"{row.place}: {answer} as {other}")
    print(f"own answer rejected: {len(rejected)} of {len(rows)}", *rejected, sep="\n  ")
    print(f"own answer, respelt, rejected: {len(respaced)} of {len(rows)}", *respaced, sep="\n  ")
    print(f"another row's answer accepted: {len(accepted)} of {others}", *accepted, sep="\n  ")


if __name__ == "__main__":
    main()
