"""TRL's `AsyncGRPOTrainer` on a CPU. Only vLLM's server, the weight transfer and the policy's loss are stand-ins."""

import socket
import threading
from contextlib import contextmanager
from unittest import mock

import uvicorn
from datasets import Dataset
from fastapi import FastAPI, Request
from trl import AsyncGRPOConfig

from llmv_rl.trainers.async_grpo import AsyncGRPOTrainer, RolloutLoop
from support import scripted_groups
from support.tiny_models import saved, tiny_text_model, tiny_tokenizer


@contextmanager
def generation_server(seconds_each=0.0):
    engine, app = scripted_groups.Engine(tiny_tokenizer(), seconds_each), FastAPI()

    @app.post("/v1/completions")
    async def complete(request: Request):
        ids = await engine.tokens((await request.json())["prompt"])
        logprobs = {"token_logprobs": [0.0] * len(ids), "top_logprobs": [{f"token_id:{each}": 0.0} for each in ids]}
        return {"choices": [{"token_ids": ids, "logprobs": logprobs}]}

    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


class OneGroupAtATime(RolloutLoop):
    """So that the guard learns in a known order."""

    def _fits_token_allowance(self):
        return not self._rollouts_unqueued and super()._fits_token_allowance()


def make_trainer(folder, url, reward, problems, loop=RolloutLoop, **settings):
    """After training, its `advantages` has each trained reply's, by its text."""
    tokenizer = tiny_tokenizer()

    class OnCpu(AsyncGRPOTrainer):
        loop_cls = loop

        def _sync_weight(self):
            pass

        def _log_step_metrics(self):
            pass

        def compute_loss(self, model, inputs, **_):
            return sum(parameter.sum() for parameter in model.parameters()) * 0

    config = AsyncGRPOConfig(
        output_dir=str(folder / "run"),
        vllm_server_base_url=url,
        num_generations=scripted_groups.GROUP_SIZE,
        use_cpu=True,
        bf16=False,
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    dataset = Dataset.from_list([scripted_groups.row(problem) for problem in range(problems)])
    policy = saved(folder / "policy", *tiny_text_model())
    needing_a_gpu = dict.fromkeys(["get_peak_flops_per_device", "WeightTransferClient"], lambda *_, **__: None)
    with mock.patch.multiple("trl.trainer.async_grpo_trainer", **needing_a_gpu):
        trainer = OnCpu(policy, reward, args=config, train_dataset=dataset, processing_class=tokenizer)
    trainer.advantages = {}

    take = trainer.rollout_queue.get

    def noting(**options):
        sample = take(**options)
        if not isinstance(sample, int):
            trainer.advantages.setdefault(sample.completion[0]["content"], sample.advantage)
        return sample

    trainer.rollout_queue.get = noting
    return trainer
