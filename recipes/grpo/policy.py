"""Loading the policy with its LoRA adapter, and sampling from it outside a training step."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from llmv_rl.backends.local.loading import load_config

from .settings import GrpoSettings

Problem = dict[str, Any]  # A row of the dataset: a prompt, and the columns that its rewards read.
Batch = dict[str, Any]  # Columns, as a reward function gets them.
TokenIds = list[list[int]]


def set_threads(settings: GrpoSettings) -> None:
    """Give a CPU run its share of the cores. `accelerate launch` holds each process to one thread, which suits GPUs."""
    if threads := settings.threads or _threads_asked_for():
        torch.set_num_threads(threads)
    elif not torch.cuda.is_available():
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def _threads_asked_for() -> int | None:
    """The user's own OMP_NUM_THREADS. A launcher writes one too, so under one it is what the launcher was given."""
    environment = dict(os.environ)
    parent = psutil.Process().parent()
    if parent and ("ACCELERATE_MIXED_PRECISION" in environment or "TORCHELASTIC_RUN_ID" in environment):
        with suppress(psutil.Error):
            environment = parent.environ()
    threads = environment.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(threads) if threads.isdecimal() else None


def load_tokenizer(settings: GrpoSettings) -> Any:
    load_config(settings.model)
    tokenizer = AutoTokenizer.from_pretrained(settings.model, padding_side="left")
    if not tokenizer.chat_template:
        raise ValueError(f"{settings.model} has no chat template; use an instruction-tuned model")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def load_base_model(settings: GrpoSettings) -> Any:
    return AutoModelForCausalLM.from_pretrained(settings.model, dtype=settings.policy_dtype)


def with_adapter(model: Any, settings: GrpoSettings) -> Any:
    set_seed(settings.seed)
    adapter = LoraConfig(r=settings.lora_rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, adapter)


def stop_token_ids(policy: Any, tokenizer: Any) -> list[int]:
    configured = policy.generation_config.eos_token_id
    if not isinstance(configured, list):
        configured = [configured]
    return sorted({tokenizer.eos_token_id, *configured} - {None})


def prompt_ids(tokenizer: Any, problems: Sequence[Problem], settings: GrpoSettings) -> TokenIds:
    template = {"add_generation_prompt": True, "return_dict": False, **settings.chat_template_kwargs}
    return [tokenizer.apply_chat_template(problem["prompt"], **template) for problem in problems]


def generate(policy: Any, tokenizer: Any, prompts: TokenIds, max_new_tokens: int, temperature: float) -> TokenIds:
    """One completion of each prompt, in one batch, up to and with its stop token. A temperature of 0 is greedy."""
    stop_ids = stop_token_ids(policy, tokenizer)
    inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(policy.device)
    # A checkpoint's own top_k, top_p and penalty must not apply: training samples without them.
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    generated = policy.generate(
        **inputs,
        **sampling,
        do_sample=bool(temperature),
        repetition_penalty=1.0,
        use_cache=True,
        max_new_tokens=max_new_tokens,
        eos_token_id=stop_ids,
        pad_token_id=tokenizer.pad_token_id,
    )
    return [_without_padding(row, stop_ids) for row in generated[:, inputs["input_ids"].shape[1] :].tolist()]


def _without_padding(ids: list[int], stop_ids: Sequence[int]) -> list[int]:
    for position, token in enumerate(ids):
        if token in stop_ids:
            return ids[: position + 1]
    return ids


def as_batch(problems: Sequence[Problem], completion_ids: TokenIds, tokenizer: Any) -> Batch:
    """Problems and their completions as the columns that TRL gives a reward function."""
    names = problems[0] if problems else ["prompt"]
    batch = {name: [problem[name] for problem in problems] for name in names}
    batch["prompts"] = batch.pop("prompt")
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in completion_ids]
    batch["completions"] = [[{"role": "assistant", "content": text}] for text in texts]
    batch["completion_ids"] = completion_ids
    return batch
