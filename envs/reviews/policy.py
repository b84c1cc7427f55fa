"""A tiny starting policy that knows a review's form, and picks each line's adjective at random."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from .task import KIND, PARTS, UNKIND, problem, review

WORDS = (*KIND, *UNKIND)
WIDTH, WORD_DISTANCE = 80, 6
UPDATES, BATCH = 700, 32


def write_policy(folder: Path, lines: int, adjectives: Sequence[str] = WORDS) -> None:
    """Nothing in it tells the kind words from the others, so by default it is right once in 4**lines."""
    tokenizer = _tokenizer(adjectives)
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    model = LlamaForCausalLM(LlamaConfig.from_dict({"vocab_size": len(tokenizer), **sizes, **ids}))
    # Words that are taught only as equals end up alike, and an adapter could not favour one without breaking the
    # form. So each gets a dimension of its own, which nothing reads or writes while the form is taught.
    for name, weight in model.state_dict().items():
        if weight.ndim == 2:
            (weight if "o_proj" in name or "down_proj" in name else weight.T)[: len(adjectives)] = 0
    words = torch.tensor(tokenizer.convert_tokens_to_ids(adjectives))
    _teach_the_form(model, tokenizer, words, lines)
    head = model.lm_head.weight.data
    head[words] = head[words].mean(0) + WORD_DISTANCE * torch.eye(len(adjectives), WIDTH)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def _teach_the_form(model: Any, tokenizer: Any, words: torch.Tensor, lines: int) -> None:
    rng, optimiser = random.Random(0), torch.optim.Adam(model.parameters(), 5e-3)
    adjectives = tokenizer.convert_ids_to_tokens(words)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, UPDATES)
    for _ in range(UPDATES):
        chosen = [rng.sample(PARTS, lines) for _ in range(BATCH)]
        texts = [f"{problem(parts)}{review(rng.choices(adjectives, k=lines), parts)}</s>" for parts in chosen]
        tokens, reply = torch.tensor(tokenizer(texts)["input_ids"]), 2 * lines + 1
        wanted = torch.nn.functional.one_hot(tokens[:, -reply:], len(tokenizer)).float()
        wanted[:, :-1:2] = torch.zeros(len(tokenizer)).index_fill(0, words, 1 / len(words))
        logits = model(tokens[:, :-1], logits_to_keep=reply).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(0, 1)).backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()


def _tokenizer(adjectives: Sequence[str]) -> PreTrainedTokenizerFast:
    """A token is a word, with the mark that follows it."""
    tokens = ["<pad>", "</s>", "Praise", " the", *adjectives, *(f" {part}{mark}" for part in PARTS for mark in ",.\n")]
    inner = Tokenizer(models.WordLevel({token: number for number, token in enumerate(tokens)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\w+[,.\n]?"), "isolated")
    inner.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="</s>", chat_template=template)
