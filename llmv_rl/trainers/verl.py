"""The reward in verl: `verl_reward` scores each rollout as it ends, and `Sampler` then pays whole groups.

verl sends each rollout to any one of its reward workers, so nothing there may keep state. The guard, its referee and
the metrics all live in the sampler, which runs once, in the driver.
"""

import base64
import logging
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..completions.batch import Sample
from ..completions.columns import awaited
from ..completions.messages import MessageReader, Messages
from ..completions.reward import GuardedReward, VerifierReward
from ..errors import VerifierError
from ..files import read_json, write_json
from .common import Weighted, check_one_at_a_time, lone_reward, needs_groups, pay_groups, score_early

logger = logging.getLogger(__name__)

STATE_FILE = "llmv_reward.json"
# verl's own pool has at most 32 threads, and each waits for the judge.
THREADS = 128
_SAMPLER_SETTING = "trainer.v1.sampler.custom_sampler={path: 'pkg://llmv_rl.trainers.verl', name: Sampler}"
_TASK_KEYS = ("prompt", "question", "problem")
# Our key in `extra_info`, on the way to the reward, and in its result, on the way to the sampler.
_KEY = "llmv"
_UNSCALED_ESTIMATORS = ("rloo", "rloo_vectorized", "opo", "remax", "gpg")


@dataclass(frozen=True)
class _Rollout:
    """One rollout in tokens, with its row of the dataset."""

    messages: Messages
    prompt_ids: list[int]
    response_ids: list[int]
    num_turns: int
    data_source: str = ""
    ground_truth: Any = None
    extra_info: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Scored:
    """What a reward worker tells the sampler. `mask` says which tokens it took for the policy's own."""

    rollout: _Rollout
    mask: list[int] | None = None
    sample: Sample | None = None
    graded: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None


def verl_reward(
    reward: VerifierReward, correctness: Callable[..., Any] | None = None, weight: float | None = None
) -> "ComputeScore":
    """Make verl's `compute_score` from a reward, which as a rule is on a `RewardClient`.

    The reward's columns are the keys of `extra_info`, "ground_truth", "data_source", and the keys that `correctness`
    returns. A `GuardedReward` is the whole reward. Any other pays `correctness + weight * reward`.

    Args:
        correctness: another `compute_score`, such as verl's `default_compute_score`. It reads only the policy's own
            text. A plain number from it is both of the columns "score" and "acc".
        weight: 0.1 beside `correctness`, and otherwise 1.
    """
    _pass_rollouts_to_rewards()
    return ComputeScore(Weighted.of(reward, correctness is not None, weight), correctness)


class ComputeScore:
    """What `verl_reward` returns."""

    def __init__(self, weighted: Weighted, correctness: Callable[..., Any] | None) -> None:
        self.weighted = weighted
        self.reward = weighted.reward
        self.correctness = correctness

    def __call__(
        self, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any
    ) -> dict[str, Any]:
        extra_info = dict(extra_info or {})
        row = {"data_source": data_source, "ground_truth": ground_truth, "extra_info": extra_info}
        if _KEY not in extra_info:
            self._check_flat_string(solution_str, extra_info.get("num_turns"))
            return self.logged(*self._score(_Rollout([], [], [], 2, **row), solution_str, solution_str))

        config, tokenizer, rollout = extra_info.pop(_KEY)
        self.check_config(config)
        rollout, reader = replace(rollout, **row), _reader(config, tokenizer)
        mask = _find_mask(rollout, reader)
        if not config.trainer.use_v1:
            if mask is None:
                raise ValueError(
                    f"the turns of this rollout cannot be told apart; set use_v1=true and {_SAMPLER_SETTING}"
                )
            return self.logged(*self.score(rollout, mask, reader, config))

        # This trainer only logs an error, and trains on the rest of the group. So the sampler raises it instead.
        scored, result = _Scored(rollout), {"score": 0.0}
        try:
            if mask is not None:
                sample, graded = self.score(rollout, mask, reader, config)
                scored = _Scored(rollout, mask, sample, graded)
                result = self.logged(sample, graded)
        except Exception as error:
            logger.exception("the reward failed")
            scored = _Scored(rollout, error=f"{type(error).__name__}: {error}")
        return result | {_KEY: base64.b64encode(pickle.dumps(scored)).decode()}

    def check_config(self, config: Any) -> None:
        """Refuse the settings of verl under which this reward would be wrong."""
        algorithm = config.algorithm
        is_grpo = algorithm.adv_estimator in ("grpo", "grpo_vectorized")
        is_scaled = (
            algorithm.norm_adv_by_std_in_grpo if is_grpo else algorithm.adv_estimator not in _UNSCALED_ESTIMATORS
        )
        if is_scaled and self.weighted.needs_unscaled_advantages:
            raise ValueError(
                "verl would rescale the advantages, which blows the judge's noise up to full size; set "
                f"{'' if is_grpo else 'algorithm.adv_estimator=grpo '}algorithm.norm_adv_by_std_in_grpo=false"
            )
        if not config.trainer.use_v1:
            check_one_at_a_time(self.reward, "verl's older trainer", f"set trainer.use_v1=true and {_SAMPLER_SETTING}")
        elif not config.trainer.v1.sampler.custom_sampler.path:
            raise ValueError(f"the reward needs its sampler, to pay whole groups; set {_SAMPLER_SETTING}")

    def score(
        self, rollout: _Rollout, mask: Sequence[int], reader: MessageReader, config: Any
    ) -> tuple[Sample, Mapping[str, Any]]:
        """Grade and score one rollout, given which of its tokens the policy wrote."""
        ids = rollout.response_ids
        is_full = len(ids) >= config.actor_rollout_ref.rollout.response_length
        cut_off = is_full and not reader.template.is_control(ids[-1])
        completion = reader.read_episode(reader.decode(rollout.prompt_ids), ids, mask, cut_off)
        own_ids = [token for token, is_own in zip(ids, mask, strict=True) if is_own]
        return self._score(rollout, completion, reader.template.tokenizer.decode(own_ids, skip_special_tokens=True))

    def logged(self, sample: Sample, graded: Mapping[str, Any]) -> dict[str, Any]:
        """What a rollout earns by itself, beside what `correctness` said. Validation reports this."""
        value = lone_reward(self.reward, sample)
        judged = {} if needs_groups(self.reward) else {"verifier": value}
        return {**graded, **judged, "score": self.weighted.total(value, float(graded.get("score", 0.0)))}

    def _score(self, rollout: _Rollout, completion: str | Messages, own_text: str) -> tuple[Sample, Mapping[str, Any]]:
        dataset_row = {"data_source": rollout.data_source, "ground_truth": rollout.ground_truth}
        graded: Any = {}
        if self.correctness:
            graded = awaited(self.correctness(solution_str=own_text, extra_info=rollout.extra_info, **dataset_row))
            if not isinstance(graded, Mapping):
                graded = {"score": graded, "acc": float(graded)}
        row = {**rollout.extra_info, **graded, **dataset_row}
        task = next((row[key] for key in _TASK_KEYS if row.get(key) is not None), rollout.messages or None)
        if task is None:
            raise ValueError(f"verl did not pass the prompt; put it in extra_info as one of {', '.join(_TASK_KEYS)}")
        row |= {"prompts": task.tolist() if hasattr(task, "tolist") else task, "completions": completion}
        if rollout.response_ids:  # The guard allows for length, in tokens as under TRL.
            row["completion_ids"] = rollout.response_ids
        return score_early(self.reward, row), graded

    def _check_flat_string(self, solution_str: str, num_turns: int | None) -> None:
        """A call by hand, or from a reward manager of the user's own, brings neither tokens nor verl's settings."""
        advice = "use verl's default reward manager, reward.reward_manager.name=naive"
        check_one_at_a_time(self.reward, "this caller", advice)
        if "<tool_response>" in solution_str if num_turns is None else num_turns > 2:
            raise ValueError(f"in one flat string, a tool's words cannot be told from the policy's; {advice}")
        if num_turns is not None and self.weighted.needs_unscaled_advantages:
            raise ValueError(f"how verl scales its advantages cannot be read from here; {advice}")


class Sampler:
    """verl's own replay buffer, which also pays each batch's groups before their advantages are computed.

    Name it in `trainer.v1.sampler.custom_sampler`. It logs the reward's metrics, and saves its state in checkpoints.
    """

    def __init__(self, **arguments: Any) -> None:
        from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync
        from verl.utils.import_utils import load_extern_object

        self._buffer = (ReplayBuffer if arguments["trainer_mode"] == "sync" else ReplayBufferAsync)(**arguments)
        self._trainer = arguments["refill_fn"].__self__  # verl gives a sampler none of its config but this way.
        config = self._trainer.config
        function = config.reward.custom_reward_function
        compute_score = load_extern_object(function.path, function.name) if function.path else None
        if not isinstance(compute_score, ComputeScore):
            raise ValueError("this sampler needs reward.custom_reward_function to be what verl_reward returns")
        self._compute_score = compute_score
        self._compute_score.check_config(config)
        if (config.algorithm.get("filter_groups") or {}).get("enable"):
            raise ValueError(
                "filter_groups drops the groups that are all wrong, where the judge helps most, and verl does not "
                "apply it under a custom sampler; set algorithm.filter_groups.enable=false"
            )
        if config.trainer.v1.sampler.sync_refill_failed_groups:
            raise ValueError("verl does not refill groups under a custom sampler; set sync_refill_failed_groups=false")
        self.reward = self._compute_score.reward
        self._has_started = False
        # Stand in for the trainer's checkpoint callback, and pass each call on to it.
        self._checkpoint_callback = self._trainer.checkpoint_callback
        self._trainer.checkpoint_callback = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[Any, dict[str, Any]]:
        import torch
        import transfer_queue
        from verl.utils.tensordict_utils import get_tensordict

        is_training = partition_id == "train"
        if is_training and not self._has_started:
            self._resume(global_steps - 1)
        batch, metrics = self._buffer.sample(
            global_steps=global_steps, partition_id=partition_id, batch_size=batch_size
        )
        place = {"keys": batch.keys, "partition_id": partition_id}
        data = transfer_queue.kv_batch_get(**place, select_fields=["extra_fields", "response_mask"])
        extra_fields = [dict(fields) for fields in data.pop("extra_fields").tolist()]
        masks = [mask.tolist() for mask in data["response_mask"].unbind()]

        # A key is `group_session_output`. A session's last output is the one that was scored, and all share its pay.
        sessions = [key.rpartition("_")[0] for key in batch.keys]
        in_order = sorted(range(len(sessions)), key=lambda row: int(batch.keys[row].rpartition("_")[2]))
        last_rows = {sessions[row]: row for row in in_order}
        with ThreadPoolExecutor(THREADS) as pool:
            scored = list(pool.map(lambda row: self._receive(extra_fields[row], masks[row]), last_rows.values()))
        results = [self._compute_score.logged(sample, graded) for sample, graded in scored]
        totals = [result["score"] for result in results]
        if is_training:
            group_ids = [session.rpartition("_")[0] for session in last_rows]
            values, own_metrics = pay_groups(self.reward, [sample for sample, _ in scored], group_ids)
            metrics |= own_metrics
            totals = [
                self._compute_score.weighted.total(value, float(graded.get("score", 0.0)))
                for value, (_, graded) in zip(values, scored, strict=True)
            ]

        paid = dict(zip(last_rows, zip(totals, results, strict=True), strict=True))
        token_rewards = [torch.zeros(len(mask)) for mask in masks]
        for session, fields, rewards in zip(sessions, extra_fields, token_rewards, strict=True):
            rewards[-1], fields["reward_extra_info"] = paid[session]
        rm_scores = torch.nested.as_nested_tensor(token_rewards, layout=torch.jagged)
        written = get_tensordict({"rm_scores": rm_scores, "extra_fields": extra_fields})
        transfer_queue.kv_batch_put(**place, fields=written)
        return batch, metrics

    def on_save(self, checkpoint_dir: str, **details: Any) -> None:
        if isinstance(self.reward, GuardedReward):
            write_json(Path(checkpoint_dir) / STATE_FILE, self.reward.state_dict())
        self._checkpoint_callback.on_save(checkpoint_dir=checkpoint_dir, **details)

    def _resume(self, step: int) -> None:
        self._has_started = True
        settings = self._trainer.config.trainer
        if step == 0 or not isinstance(self.reward, GuardedReward):
            return
        folder = Path(settings.default_local_dir) / f"global_step_{step}"
        path = Path(settings.resume_from_path if settings.resume_mode == "resume_path" else folder) / STATE_FILE
        if state := read_json(path):
            self.reward.load_state_dict(state)
        else:
            logger.warning("%s was trained with no guard, so the guard starts afresh", path.parent)

    def _receive(self, extra_fields: Mapping[str, Any], mask: list[int]) -> tuple[Sample, Mapping[str, Any]]:
        """A worker's result. If it did not find the policy's own tokens, which only we are told, score them now."""
        packed = extra_fields.get("reward_extra_info", {}).get(_KEY)
        if packed is None:
            raise ValueError(
                "a rollout was not scored by verl_reward: its agent loop must leave reward_score unset, and "
                "reward.reward_manager.name must be naive"
            )
        scored: _Scored = pickle.loads(base64.b64decode(packed))
        if scored.error:
            raise VerifierError(f"the reward failed in one of verl's workers, with {scored.error}")
        if scored.sample is not None and scored.mask == mask:
            return scored.sample, scored.graded
        config = self._trainer.config
        return self._compute_score.score(scored.rollout, mask, _reader(config, self._trainer.tokenizer), config)


def _pass_rollouts_to_rewards() -> None:
    """Make verl's naive reward manager pass on what it has: the tokens, the tokenizer and the config.

    By itself it gives a reward one flat string. verl loads the reward's file first, and then looks its manager up.
    """
    if "verl" not in sys.modules:
        return
    from verl.experimental.reward_loop.reward_manager import NaiveRewardManager
    from verl.experimental.reward_loop.reward_manager.registry import REWARD_MANAGER

    class RewardManager(NaiveRewardManager):
        def __init__(self, *arguments: Any, **named: Any) -> None:
            super().__init__(*arguments, **named)
            self.loop.set_default_executor(ThreadPoolExecutor(THREADS, "llmv-verl"))

        async def run_single(self, data: Any) -> dict[str, Any]:

            data = data[-1:]
            passed = {_KEY: (self.config, self.tokenizer, _read_rollout(data[0]))}
            extra_info = {**(data[0].non_tensor_batch.get("extra_info") or {}), **passed}
            data.non_tensor_batch["extra_info"] = np.array([extra_info], dtype=object)
            return await super().run_single(data)

    REWARD_MANAGER["naive"] = RewardManager


def _read_rollout(item: Any) -> _Rollout:
    row, tensors = item.non_tensor_batch, item.batch
    prompt_ids, response_ids = tensors.get("prompts", tensors["responses"][:0]), tensors["responses"]
    if "response_len" in row:
        prompt_ids, response_ids = prompt_ids[: row["prompt_len"]], response_ids[: row["response_len"]]
    else:
        attended = tensors["attention_mask"].bool()
        prompt_ids = prompt_ids[attended[: len(prompt_ids)]]
        response_ids = response_ids[attended[-len(response_ids) :]]
    num_turns = int(row.get("__num_turns__", 2))
    return _Rollout(list(row.get("raw_prompt", ())), prompt_ids.tolist(), response_ids.tolist(), num_turns)


def _reader(config: Any, tokenizer: Any) -> MessageReader:
    return MessageReader.of(tokenizer, dict(config.data.get("apply_chat_template_kwargs") or {}))


def _find_mask(rollout: _Rollout, reader: MessageReader) -> list[int] | None:
    """Which tokens the policy wrote, or `None` if the turns that we find are not as many as verl counted."""
    if rollout.num_turns <= 2:  # The prompt counts as one.
        return [1] * len(rollout.response_ids)
    mask = reader.find_mask(rollout.response_ids)
    changes = sum(before != after for before, after in pairwise(mask))
    return mask if changes + 2 == rollout.num_turns else None
