"""This checkout's local judge against an earlier release's, taking turns on the workloads of `scoring.py`."""

# llmv_rl is imported inside the functions, since each process has to choose its checkout first.
import argparse
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple


class Job(NamedTuple):
    """A workload as plain data, which any release can read."""

    model: str
    mode: str
    criteria: Any
    style: str
    schedule: str
    groups: list[list[tuple[Any, list[Any]]]]


class Outcome(NamedTuple):
    seconds: float
    computed_tokens: float
    scores: list[float]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a checkout of the earlier release")
    parser.add_argument("--workloads", nargs="+", default=["rubric", "outcome", "tournament_16", "steps", "frames"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--data", type=Path, help="a MATH file to cut the text from")
    parser.add_argument("--runs", type=int, default=3, help="turns for each checkout")
    args = parser.parse_args()
    if not (args.release / "llmv_rl").is_dir():
        parser.error(f"{args.release} is not a checkout of llmv-rl")
    return args


def use_checkout(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    warnings.filterwarnings("ignore", "only .* is on the scale")
    import llmv_rl

    if not Path(llmv_rl.__file__).is_relative_to(checkout):
        raise RuntimeError(f"llmv_rl came from {llmv_rl.__file__}, and not from {checkout}")


@lru_cache(maxsize=1)
def load(model: str) -> Any:
    from llmv_rl import Verifier

    return Verifier.from_pretrained(model, device="cpu").backend


def score(job: Job) -> Outcome:
    from llmv_rl import RewardModel, Trajectory, Verifier

    backend = load(job.model)
    backend.forget()
    groups = [[Trajectory(task, steps) for task, steps in group] for group in job.groups]
    started = time.perf_counter()
    verifier = Verifier(backend, job.criteria, style=job.style, min_mass=0)
    results = RewardModel(verifier, job.mode, schedule=job.schedule).evaluate(groups)
    seconds = time.perf_counter() - started
    scores = [float(each) for result in results for each in result.scores]
    return Outcome(seconds, RewardModel.metrics(results)["verifier/computed_tokens"], scores)


def jobs(name: str, args: argparse.Namespace) -> list[Job]:
    """Give a workload's warm-up, and then the workload."""
    from transformers import AutoTokenizer
    from workloads import TEXT_WORKLOADS, Texts, Workload, episodes

    if name == "frames":
        model, workload = args.vision_model, Workload("process", "robot", episodes(1))
    else:
        texts = Texts(AutoTokenizer.from_pretrained(args.model), args.data)
        model, workload = args.model, TEXT_WORKLOADS[name](texts, 1)
    found = []
    for each in (workload.warm_up(), workload):
        groups = [[(trajectory.task, list(trajectory.steps)) for trajectory in group] for group in each.groups]
        found.append(Job(model, each.mode, each.criteria, each.style, each.schedule, groups))
    return found


def describe(ours: list[Outcome], theirs: list[Outcome]) -> str:
    ratios = [old.seconds / new.seconds for new, old in zip(ours, theirs, strict=True)]
    gap = max(abs(new - old) for new, old in zip(ours[0].scores, theirs[0].scores, strict=True))
    return (
        f"{median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"in {median(each.seconds for each in ours):.1f} s, "
        f"{ours[0].computed_tokens:.0f} tokens against {theirs[0].computed_tokens:.0f}, scores within {gap:.2g}"
    )


def process_in(checkout: Path) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_checkout, (checkout.resolve(),))


def main() -> None:
    args = parse()
    with process_in(Path(__file__).parent.parent) as ours, process_in(args.release) as theirs:
        for name in args.workloads:
            warm_up, job = jobs(name, args)
            outcomes: dict[ProcessPoolExecutor, list[Outcome]] = {ours: [], theirs: []}
            turns = list(outcomes)
            for process in turns:
                process.submit(score, warm_up).result()
            for _ in range(args.runs):
                for process in turns:
                    outcomes[process].append(process.submit(score, job).result())
                turns.reverse()  # So that a machine whose speed drifts favours neither.
            print(f"{name}: {describe(outcomes[ours], outcomes[theirs])}", flush=True)


if __name__ == "__main__":
    main()
