"""Held-out accuracy and scores, from one reply to each problem or, with tools, one sampled episode."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from tqdm.auto import tqdm

from llmv_rl import RewardModel, Verifier, VerifierReward
from llmv_rl.completions.batch import BatchReader
from llmv_rl.completions.columns import numbers
from llmv_rl.completions.distributed import Ranks
from llmv_rl.completions.refereeing import Referee
from llmv_rl.files import read_json, write_json

from ..runs.folder import is_main_process
from .policy import Batch, TokenIds, as_batch, generate, prompt_ids, stop_token_ids
from .rewards import Rewards, build_checker, judge_context, judge_of, verifier_among
from .rollouts import RolloutWriter, Row, labelled_rows
from .settings import GrpoSettings
from .trainer import RecipeTrainer

# Beside a checker, the verifier scores this many of each process's held-out completions, for the saved rollouts.
EXPLAINED = 32
BEST_FORMAT = 1


class _Graded(NamedTuple):
    rows: list[Row]
    verifier_tokens: float


class Evaluator:
    """Call it with a step for that step's `eval/` metrics. Each process takes a share, and all get the result."""

    def __init__(
        self,
        settings: GrpoSettings,
        trainer: RecipeTrainer,
        rewards: Rewards,
        problems: Dataset,
        writer: RolloutWriter | None,
        referee: Verifier | None = None,
    ) -> None:
        self._settings = settings
        self._trainer = trainer
        self._problems = list(problems)
        self._writer = writer
        self._stop_ids = stop_token_ids(trainer.accelerator.unwrap_model(trainer.model), trainer.processing_class)
        self._checker = build_checker(settings)
        self._referee = Referee(referee, None, settings.on_error) if referee else None
        self._judge = None
        verifier_reward = verifier_among(rewards)
        if verifier_reward and (writer or not self._checker):
            on_error = "skip" if self._checker else settings.on_error  # An explanation is no reason to stop a run.
            model = RewardModel(judge_of(verifier_reward), "outcome", on_error=on_error)
            # Under the training reward's name it would take that reward's place in the log and in the checkpoints.
            self._judge = VerifierReward(model, gather=False, name="held_out", **judge_context(settings))

    def __call__(self, step: int) -> dict[str, float]:
        ranks = Ranks(gather=True)
        rows: list[Row] = []
        verifier_tokens = 0.0
        for batch in self._episodes(ranks) if self._trainer.tools else self._replies(ranks):
            to_explain = max(0, EXPLAINED - len(rows) // ranks.count) if self._checker else len(batch["prompts"])
            for share in ranks.gather(partial(self._grade, batch, to_explain)):
                rows += share.rows
                verifier_tokens += share.verifier_tokens
        rows = rows[: len(self._problems)]

        metrics = {}
        if known := [row["reward"] for row in rows if row["reward"] is not None]:
            metrics["eval/accuracy" if self._checker else "eval/verifier_score"] = fmean(known)
        if refereed := [row["referee_score"] for row in rows if row.get("referee_score") is not None]:
            metrics["eval/referee_score"] = fmean(refereed)
        if self._judge or self._referee:
            metrics["eval/verifier_tokens"] = verifier_tokens
        metrics["eval/cut_off_share"] = fmean(row.pop("cut_off") for row in rows)
        if self._writer:
            self._writer.add("eval", step, [row | {"split": "eval", "group": n} for n, row in enumerate(rows)])
        return metrics

    def _grade(self, batch: Batch, to_explain: int) -> _Graded:
        """This process's rows, the first `to_explain` of them with the verifier's score."""
        if not batch["prompts"]:
            return _Graded([], 0)
        labels = numbers(batch, self._checker) if self._checker else None
        rows = labelled_rows(batch, labels, self._settings)
        explanations, tokens = [], 0.0
        if self._judge and to_explain:
            first = {name: value[:to_explain] if isinstance(value, list) else value for name, value in batch.items()}
            self._judge(**first, group_ids=range(len(first["prompts"])))
            explanations = self._judge.explanations()
            tokens = self._judge.metrics["held_out/prompt_tokens"] + self._judge.metrics["held_out/output_tokens"]
        for index, row in enumerate(rows):
            why = explanations[index] if index < len(explanations) else None
            cut_off = batch["completion_ids"][index][-1] not in self._stop_ids
            row |= {"reward": self._reward(row["label"], why), "advantage": None, "verifier": why, "cut_off": cut_off}
        if self._referee:
            samples = BatchReader(**judge_context(self._settings)).read(batch)
            verdicts = self._referee.evaluate([[sample.trajectory] for sample in samples])
            for row, verdict in zip(rows, verdicts, strict=True):
                row["referee_score"] = None if verdict.error else float(verdict.scores[0])
                if row["verifier"]:
                    row["verifier"]["referee_score"] = row["referee_score"]
                tokens += verdict.usage.prompt_tokens + verdict.usage.output_tokens
        return _Graded(rows, tokens)

    def _reward(self, label: float | None, why: Any) -> float | None:
        if not self._checker:
            return why["score"]
        if label is not None:
            return float(label)
        # To a user's checker, None means that the row is not its own. Maths that could not be graded is not solved.
        return None if self._settings.reward else 0.0

    def _replies(self, ranks: Ranks) -> Iterator[Batch]:
        tokenizer = self._trainer.processing_class
        problems = self._problems[ranks.index :: ranks.count]
        problems.sort(key=lambda problem: len(problem["prompt"][-1]["content"]))  # Less padding.
        generate_with = generate_with_vllm if self._settings.use_vllm else generate_with_transformers
        completion_ids = generate_with(self._trainer, prompt_ids(tokenizer, problems, self._settings), self._settings)
        yield self._trainer.outside_training(as_batch(problems, completion_ids, tokenizer))

    def _episodes(self, ranks: Ranks) -> Iterator[Batch]:
        """TRL needs as many rows on each process, so the last batch may repeat some, which are not counted."""
        total = len(self._problems)
        at_once = self._settings.eval_batch_size * ranks.count
        for start in range(0, total, at_once):
            size = math.ceil(min(at_once, total - start) / ranks.count)
            first = start + ranks.index * size
            problems = [dict(self._problems[index % total]) for index in range(first, first + size)]
            with _own_randomness(start + ranks.index):
                batch = self._trainer.play(problems)
            yield batch


class BestAdapter:
    """Keeps, in the run's `best/`, the adapter whose held-out answers the referee has liked best."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "best"

    def record(self) -> dict[str, Any] | None:
        """Its `step` and `referee_score`, if there is one."""
        file = self.folder / "best.json"
        return read_json(file) if file.exists() else None

    def offer(self, policy: Any, step: int, metrics: dict[str, float]) -> None:
        score = metrics.get("eval/referee_score")
        if score is None or not is_main_process():
            return
        best = self.record()
        if best and score <= best["referee_score"]:
            return
        partial_folder = self.folder.with_suffix(".partial")
        policy.save_pretrained(partial_folder)
        write_json(partial_folder / "best.json", {"format_version": BEST_FORMAT, "step": step, "referee_score": score})
        shutil.rmtree(self.folder, ignore_errors=True)
        partial_folder.rename(self.folder)


def generate_with_vllm(trainer: RecipeTrainer, prompts: TokenIds, settings: GrpoSettings) -> TokenIds:
    from vllm import SamplingParams

    # TRL sends vLLM the weights only before it samples, so they are a step old.
    trainer.vllm_generation.sync_weights()
    stop_ids = stop_token_ids(trainer.accelerator.unwrap_model(trainer.model), trainer.processing_class)
    shared = {"max_tokens": settings.max_new_tokens, "stop_token_ids": stop_ids, "detokenize": False}
    sampling = [SamplingParams(temperature=settings.eval_temperature, seed=n, **shared) for n in range(len(prompts))]
    requests = [{"prompt_token_ids": ids} for ids in prompts]
    replies = trainer.vllm_generation.llm.generate(requests, sampling, use_tqdm=trainer.accelerator.is_main_process)
    return [list(reply.outputs[0].token_ids) for reply in replies]


def generate_with_transformers(trainer: RecipeTrainer, prompts: TokenIds, settings: GrpoSettings) -> TokenIds:
    accelerator = trainer.accelerator
    policy = accelerator.unwrap_model(trainer.model)
    was_training = policy.training
    policy.eval()
    completions = []
    starts = range(0, len(prompts), settings.eval_batch_size)
    for start in tqdm(starts, "evaluating", leave=False, disable=not accelerator.is_main_process):
        some = prompts[start : start + settings.eval_batch_size]
        with accelerator.autocast(), _own_randomness(start + accelerator.process_index):
            completions += generate(
                policy, trainer.processing_class, some, settings.max_new_tokens, settings.eval_temperature
            )
    policy.train(was_training)
    return completions


@contextmanager
def _own_randomness(seed: int) -> Iterator[None]:
    """Sample from a generator of one's own: evaluating more often must not change what training samples."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
        torch.manual_seed(seed)
        yield
