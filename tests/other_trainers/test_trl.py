"""TRL's `GRPOTrainer`, which sets the advantages that the other trainers must match, and its `AsyncGRPOTrainer`."""

import json
from types import SimpleNamespace

import pytest

from llmv_rl import GuardedReward, RewardClient, RewardModel
from support import scripted_groups
from support.service import fussy_judge, serving

pytestmark = pytest.mark.slow


def guard(verifier):
    return GuardedReward(verifier, correctness=scripted_groups.is_right)


def test_grpo_trainer_gives_the_expected_advantages(tmp_path):
    import trl
    from datasets import Dataset

    from support.scripted_policy import allowed_tokens
    from support.tiny_models import tiny_text_model

    model, tokenizer = tiny_text_model()
    found = {}

    class Noting(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            output = super()._generate_and_score_completions(inputs)
            texts = tokenizer.batch_decode(output["completion_ids"], skip_special_tokens=True)
            found.update(zip(texts, output["advantages"].tolist(), strict=True))
            return output

    def reply(row, _):
        return scripted_groups.reply(*divmod(row, scripted_groups.GROUP_SIZE))

    generate = model.generate
    model.generate = lambda **inputs: generate(**inputs, prefix_allowed_tokens_fn=allowed_tokens(tokenizer, reply))
    sizes = {"num_generations": scripted_groups.GROUP_SIZE, "per_device_train_batch_size": 16, "max_steps": 1}
    usual = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "shuffle_dataset": False}
    config = trl.GRPOConfig(str(tmp_path), scale_rewards="none", max_completion_length=60, **sizes, **usual)
    dataset = Dataset.from_list([scripted_groups.row(problem) for problem in range(4)])
    Noting(model, guard(fussy_judge()), config, dataset, processing_class=tokenizer).train()
    expected = scripted_groups.expected_advantages(guard(fussy_judge()), range(4), tokenizer)
    assert found == pytest.approx(expected, abs=1e-6) and len(set(found.values())) > 10


def test_the_async_trainer_gives_them_too_and_keeps_the_guard_across_a_resume(tmp_path):
    from support.async_trl_run import OneGroupAtATime, generation_server, make_trainer

    settings = {"loop": OneGroupAtATime, "token_budget": 230, "max_staleness": 1, "save_steps": 2}
    with serving(RewardModel(fussy_judge())) as judge, generation_server() as url:
        first = guard(RewardClient(judge))
        trainer = make_trainer(tmp_path, url, first, 40, max_steps=2, logging_steps=1, **settings)
        trainer.train()
        reference, expected = guard(fussy_judge()), {}
        for problem in range(12):
            expected |= scripted_groups.expected_advantages(reference, [problem], trainer.processing_class)
        assert len(trainer.advantages) >= 12
        assert trainer.advantages == pytest.approx({text: expected[text] for text in trainer.advantages}, abs=1e-9)
        assert "verifier/trust" in set().union(*trainer.state.log_history)

        checkpoint = tmp_path / "run" / "checkpoint-2"
        saved = json.loads((checkpoint / "trainer_state.json").read_text())
        [state] = saved["stateful_callbacks"]["llmv_rl.async_grpo"]["states"]
        assert state == first.state_dict() != guard(fussy_judge()).state_dict()

    # The guard is copied into the rollout process as that starts, so it must have its state by then.
    second, at_the_start = guard(fussy_judge()), []
    resumed = make_trainer(tmp_path, url, second, 40, max_steps=3, **settings)

    def start():
        at_the_start.append(second.state_dict())
        raise InterruptedError

    resumed.rollout_worker.start = start
    with pytest.raises(InterruptedError):
        resumed.train(resume_from_checkpoint=str(checkpoint))
    assert at_the_start == [state]


def test_trls_own_async_trainer_is_refused(monkeypatch):
    import inspect
    import multiprocessing

    from trl.trainer.async_grpo_trainer import AsyncRolloutWorker

    name = "grpo-rollout-worker-child"
    assert f'name="{name}"' in inspect.getsource(AsyncRolloutWorker.start)
    monkeypatch.setattr(multiprocessing, "current_process", lambda: SimpleNamespace(name=name))
    with pytest.raises(ValueError, match=r"llmv_rl\.trainers\.async_grpo"):
        GuardedReward(fussy_judge(), correctness="right")(["a"] * 2, ["b", "c"], right=[0, 1])
