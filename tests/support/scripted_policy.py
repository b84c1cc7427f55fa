"""Holding a tiny policy's sampling to known replies."""

from functools import partialmethod

from trl import chat_template_utils

from support.tiny_models import answering, saved, tiny_text_model


def allowed_tokens(tokenizer, reply):
    """For `generate`'s `prefix_allowed_tokens_fn`. `reply(row, context)` gives the whole of a turn."""
    opening = tokenizer.encode("<|im_start|>assistant\n")
    no_thinking = tokenizer.encode("<think>\n\n</think>\n\n")
    thinking = tokenizer.encode("<think>\n")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": ""}], add_generation_prompt=True, tokenize=False
    )
    opens_thinking = prompt.endswith("<think>\n")

    def allowed(row, ids):
        start = int((ids == opening[0]).nonzero()[-1]) + len(opening)
        start += len(no_thinking) * (ids[start : start + len(no_thinking)].tolist() == no_thinking)
        start += len(thinking) * (opens_thinking and ids[start : start + len(thinking)].tolist() == thinking)
        wanted = tokenizer.encode(reply(row, tokenizer.decode(ids[:start])) + tokenizer.eos_token)
        return [wanted[min(len(ids) - start, len(wanted) - 1)]]

    return allowed


def saved_policy(folder, monkeypatch, reply, template="qwen3"):
    """A folder with a tiny Qwen3 that has tools in its template, and that writes `reply`."""
    model, tokenizer = answering(*tiny_text_model())
    tokenizer.chat_template = getattr(chat_template_utils, f"{template}_chat_template")
    held = partialmethod(type(model).generate, prefix_allowed_tokens_fn=allowed_tokens(tokenizer, reply))
    monkeypatch.setattr(type(model), "generate", held)
    return saved(folder, model, tokenizer)
