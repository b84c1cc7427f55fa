"""Checks the grader. In a MATH file, each solution must pass with its own answer, and fail with another's.

With --labelled, the file has `candidate`, `reference` and `label`, and the grader must agree with the labels.
"""

import argparse
from pathlib import Path

from llmv_envs.math.grading import is_correct, timeouts
from llmv_envs.math.problems import COLUMNS
from llmv_rl.analysis import read_tasks
from llmv_rl.answers import final_answer
from llmv_rl.tables import read_rows


def check_solutions(path: Path) -> None:
    rows = [row for row in read_rows(path, COLUMNS, [("solution",), ("answer",)]) if row.values["answer"]]
    rejected, respaced, accepted, others = [], [], [], 0
    for row, following in zip(rows, rows[1:] + rows[:1], strict=True):
        solution, answer, other = row.values["solution"], row.values["answer"], following.values["answer"]
        if not is_correct(solution, answer):
            rejected.append(f"{row.place}: {answer}")
        # Equal strings pass without being read, so also try one that is spelt differently.
        if not is_correct(f"\\boxed{{\\displaystyle {final_answer(solution)}}}", answer):
            respaced.append(f"{row.place}: {answer}")
        others += other != answer
        if other != answer and is_correct(solution, other):
            accepted.append(f"{row.place}: {answer} as {other}")
    print(f"own answer rejected: {len(rejected)} of {len(rows)}", *rejected, sep="\n  ")
    print(f"own answer, respelt, rejected: {len(respaced)} of {len(rows)}", *respaced, sep="\n  ")
    print(f"another row's answer accepted: {len(accepted)} of {others}", *accepted, sep="\n  ")


def check_labels(path: Path) -> None:
    graded = [(each, str(task.reference)) for task in read_tasks(path) for each in task.candidates]
    for label, mistake in ((True, "right ones rejected"), (False, "wrong ones accepted")):
        labelled = [(each, gold) for each, gold in graded if each.label is label]
        differing = [
            f"{each.place}: {final_answer(str(each), gold)} against {gold}"
            for each, gold in labelled
            if is_correct(str(each), gold, require_box=False) is not label
        ]
        print(f"{mistake}: {len(differing)} of {len(labelled)}", *differing, sep="\n  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--labelled", action="store_true")
    args = parser.parse_args()
    (check_labels if args.labelled else check_solutions)(args.file)
    print(f"time-outs: {timeouts()}")


if __name__ == "__main__":
    main()
