"""How much of a young adapter is left once it is merged into bfloat16 weights, as it is for vLLM and for export.

It trains SmolLM2-135M with the rank and the learning rate of GRPO's gpu and paper presets, in small batches. The
arithmetic is float32 throughout, so that only the rounding of the weights is measured: the model is published in
bfloat16, and each merged weight is rounded to it. Prints a line of JSON for each step that is measured.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from transformers import TrainerCallback
from trl.generation.vllm_generation import _merge_lora

from llmv_recipes.grpo.data import load_data
from llmv_recipes.grpo.merging import merged_weight
from llmv_recipes.grpo.policy import load_base_model, load_tokenizer, with_adapter
from llmv_recipes.grpo.rewards import build_rewards
from llmv_recipes.grpo.settings import GrpoSettings
from llmv_recipes.grpo.trainer import build_trainer
from llmv_recipes.runs.settings import parse_settings

FLAGS = [
    *("--preset=gpu", "--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--use-vllm=false", "--dtype=float32", "--beta=0"),
    *("--train-data=generated", "--eval-size=0", "--instruction=Answer briefly.", "--require-box=false"),
    *("--group-size=8", "--groups-per-step=1", "--micro-batch-size=8", "--max-new-tokens=16"),
    *("--gradient-checkpointing=false", "--max-steps=20", "--save-every=1000"),
]
MERGES: dict[str, Callable[[Any, torch.Tensor], torch.Tensor]] = {
    "trl": lambda layer, weight: _merge_lora(layer, weight.bfloat16()),
    "ours": partial(merged_weight, dtype=torch.bfloat16),
}


class Measure(TrainerCallback):
    """Compares each merge with the adapter, on the completions of the last steps that had a gradient."""

    def __init__(self, steps: list[int], batches: int) -> None:
        self.steps = steps
        self.kept = batches
        self.batches: list[dict[str, Any]] = []

    def keep(self, batch: Any, rewards: Any, tensors: dict[str, Any]) -> None:
        if tensors["advantages"].any():
            self.batches = [*self.batches, dict(tensors)][-self.kept :]

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if state.global_step not in self.steps or not self.batches:
            return
        layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
        originals = [layer.base_layer.weight.data for layer in layers]
        with model.disable_adapter():
            before = self.log_probs(model)
        change = self.log_probs(model) - before
        figures = {"step": state.global_step, "completions": len(change), "rms_change": change.square().mean().sqrt()}
        for name, merge in MERGES.items():
            for layer, weight in zip(layers, originals, strict=True):
                layer.base_layer.weight.data = merge(layer, weight).float()
            with model.disable_adapter():
                shown = self.log_probs(model) - before
            figures[f"{name}_share"] = shown @ change / (change @ change)
            figures[f"{name}_error"] = (shown - change).norm() / change.norm()
        for layer, weight in zip(layers, originals, strict=True):
            layer.base_layer.weight.data = weight
        print(json.dumps({name: round(float(value), 4) for name, value in figures.items()}), flush=True)

    def log_probs(self, model: Any) -> torch.Tensor:
        """Each completion's log-probability."""
        sums = []
        for batch in self.batches:
            completions = batch["completion_ids"]
            ids = torch.cat([batch["prompt_ids"], completions], 1)
            logits = model(ids, logits_to_keep=completions.shape[1] + 1).logits[:, :-1]  # One prompt: no padding.
            by_token = logits.log_softmax(-1).gather(-1, completions[..., None])[..., 0]
            sums.append((by_token * batch["completion_mask"]).sum(1))
        return torch.cat(sums)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False, epilog="GRPO's flags apply too.")
    parser.add_argument("--steps", type=int, nargs="+", default=[5, 20], help="after which to measure")
    parser.add_argument("--batches", type=int, default=3, help="how many steps' completions to measure on")
    args, recipe_flags = parser.parse_known_args()
    settings = parse_settings(GrpoSettings, [*FLAGS, *recipe_flags])
    tokenizer = load_tokenizer(settings)
    policy = with_adapter(load_base_model(settings), settings)
    rewards = build_rewards(settings, policy, tokenizer, None)
    measure = Measure(args.steps, args.batches)
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(settings, Path(folder), policy, tokenizer, rewards, load_data(settings, tokenizer)[0])
        trainer.on_rollouts = measure.keep
        trainer.add_callback(measure)
        trainer.train()


if __name__ == "__main__":
    main()
