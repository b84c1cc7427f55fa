"""verl's current trainer on a CPU. Only the generation engine and the GPU workers are stand-ins.

Its dataset, agent loop, reward workers, TransferQueue, replay buffer, advantages and checkpoints are verl's own. To
save starting a process for each, the agent loop and the reward workers run in one thread of this process.
"""

import asyncio
import os
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

# Ray must stay on loopback. It reads this as it is imported.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["TQ_NUM_THREADS"] = "1"

import pandas
import ray
import torch
import transfer_queue
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ, PPOTrainerSync
from verl.utils.skip import SkipManager
from verl.workers.rollout.replica import TokenOutput

from support import scripted_groups
from support.tiny_models import saved, tiny_text_model

ROOT = Path(__file__).parents[2]


@contextmanager
def transfer_queue_running():
    # Ray's API server asks the clouds' metadata addresses where it runs, even with its usage statistics off.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(address="local", num_cpus=2, object_store_memory=100_000_000, log_to_driver=False)
    try:
        transfer_queue.init(OmegaConf.create({"backend": {"SimpleStorage": {"num_data_storage_units": 1}}}))
        yield
        transfer_queue.close()
    finally:
        ray.shutdown()


def make_config(folder, problems, batch_size, *overrides, chat_template=None):
    """Our shipped config, at a tiny size."""
    rows = []
    for problem in range(problems):
        row = scripted_groups.row(problem)
        rows.append(
            {
                "data_source": "DigitalLearningGmbH/MATH-lighteval",
                "prompt": row["prompt"],
                "reward_model": {"style": "rule", "ground_truth": row["answer"]},
                "extra_info": {"index": problem, "rubric": row["rubric"]},
            }
        )
    pandas.DataFrame(rows).to_parquet(folder / "problems.parquet")
    model, tokenizer = tiny_text_model()
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    settings = {
        "data.train_files": folder / "problems.parquet",
        "data.val_files": folder / "problems.parquet",
        "data.train_batch_size": batch_size,
        "data.shuffle": False,
        "data.dataloader_num_workers": 0,
        "data.filter_overlong_prompts": False,
        "actor_rollout_ref.model.path": saved(folder / "policy", model, tokenizer),
        "actor_rollout_ref.rollout.n": scripted_groups.GROUP_SIZE,
        "reward.custom_reward_function.path": ROOT / "examples" / "verl_guard.py",
        "trainer.default_local_dir": folder / "checkpoints",
    }
    with initialize_config_dir(str(ROOT / "recipes" / "configs" / "verl"), version_base=None):
        return compose("qwen3_8b_math", [*(f"{name}={value}" for name, value in settings.items()), *overrides])


class Trainer(PPOTrainerSync):
    """`train_step` gives each response's advantage, by its text, and the step's metrics."""

    def __init__(self, config, **engine_settings):
        super().__init__(config)
        self._init_tokenizer()
        self._init_dataloader()
        self._init_dump_executor()
        self.actor_rollout_wg = self.checkpoint_manager = mock.Mock()
        self._load_checkpoint()
        SkipManager.init(config)
        self.curr_step_profile = False
        getattr(self.replay_buffer, "_buffer", self.replay_buffer).poll_interval = 0.05

        self._engine = scripted_groups.Engine(self.tokenizer, **engine_settings)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        worker = self._in_loop(self._start_workers())
        self.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=worker.reward_loop_worker_handles)
        self.agent_loop_manager = SimpleNamespace(
            generate_sequences=lambda batch: self._in_loop(worker.generate_sequences(batch))
        )

    def train_step(self):
        self.global_steps += 1
        self.timing_raw, metrics = {}, {}
        batch = self.step(metrics, self.timing_raw)
        fields = ["responses", "advantages"]
        data = transfer_queue.kv_batch_get(keys=batch.keys, partition_id="train", select_fields=fields)
        transfer_queue.kv_clear(keys=batch.keys, partition_id="train")
        texts = [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in data["responses"].unbind()]
        return dict(zip(texts, (float(row[0]) for row in data["advantages"].unbind()), strict=True)), metrics

    def _in_loop(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start_workers(self):
        async def generate(prompt_ids, **_):
            ids = await self._engine.tokens(prompt_ids)
            return TokenOutput(token_ids=ids, log_probs=[0.0] * len(ids))

        reward_workers = [RewardLoopWorker(self.config) for _ in range(2)]
        handles = [SimpleNamespace(compute_score=SimpleNamespace(remote=each.compute_score)) for each in reward_workers]
        return AgentLoopWorkerTQ.__ray_actor_class__(self.config, SimpleNamespace(generate=generate), None, handles)

    def _balance_batch(self, batch, metrics):
        return batch

    def _compute_old_log_prob(self, batch, metrics):
        place = {"keys": batch.keys, "partition_id": batch.partition_id}
        data = transfer_queue.kv_batch_get(**place, select_fields=["response_mask"])
        data["old_log_probs"] = torch.zeros_like(data.pop("response_mask"), dtype=torch.float32)
        transfer_queue.kv_batch_put(**place, fields=data)
        return batch

    def _update_actor(self, batch, metrics):
        return batch
