"""Imitations of vLLM's, SGLang's and llama.cpp's routes, whose scores are a hash of all that decides them."""

import math
import re

from .fake_api import Reply, hashed_score


class FakeEngine:
    """Its tokens are characters. Tests change the attributes, as a restart or a flag of the server would."""

    def __init__(self, owner, **facts):
        self.cards = [{"id": "judge", "root": "/weights/one", "owned_by": owner, "max_model_len": 100_000}]
        self.version, self.path, self.opening, self.finish = "0.32.0", "/weights/one", "User:", "stop"
        self.tokenizer = self.cut_at = self.logprobs = None
        vars(self).update(facts)

    def __call__(self, path, body):
        route = getattr(self, "_" + re.sub(r"\W", "_", path.removeprefix("/v1")[1:]), None)
        return route(body) if route else Reply({}, 404)

    def _models(self, _):
        return {"data": self.cards}

    def _version(self, _):
        return {"version": self.version}

    _server_info = _version

    def _model_info(self, _):
        return {"tokenizer_path": self.tokenizer, "model_path": self.path}

    def _props(self, _):
        return {"total_slots": 2, "model_path": self.path, "default_generation_settings": {"n_ctx": 4096}}

    def _apply_template(self, body):
        content = body["messages"][0]["content"]
        text = content if isinstance(content, str) else "".join(part.get("text", "<image>") for part in content)
        opening = self.opening
        if "date_string" in body["chat_template_kwargs"] and "Today Date" in opening:  # As Llama's template does.
            opening = f"Today Date: {body['chat_template_kwargs']['date_string']}\n"
        return {"prompt": f"{opening}{text}{'' if body.get('continue_final_message') else ' Reply:'}"}

    def _tokenize(self, body):
        text = self._apply_template(body)["prompt"] if "messages" in body else body.get("prompt", body.get("content"))
        if "content" in body:
            return {"tokens": [{"id": ord(each), "piece": each} for each in text]}
        return {"tokens": list(map(ord, text)), "token_strs": list(text)}

    def _detokenize(self, body):
        return {"prompt": "".join(map(chr, body["tokens"]))}

    def _scores(self, wanted, *seen):
        if self.logprobs:
            return self.logprobs(wanted)
        score = hashed_score([*seen, self.path, self.cards[0]["root"]])
        return [math.log(1 - score), *[-40.0] * (len(wanted) - 2), math.log(score)]

    def _completions(self, body):
        prompt, wanted = body["prompt"][: body.get("truncate_prompt_tokens")], body.get("logprob_token_ids")
        top = wanted and dict(zip([f"token_id:{each}" for each in wanted], self._scores(wanted, prompt), strict=True))
        choice = {"text": "Fine.", "finish_reason": self.finish, "logprobs": {"top_logprobs": [top]}}
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}

    def _chat_completions(self, body):
        wanted = body["logprob_token_ids"]
        scores = zip(wanted, self._scores(wanted, self._apply_template(body)), strict=True)
        top = [{"token": f"token_id:{token}", "logprob": logprob} for token, logprob in scores]
        return {"choices": [{"logprobs": {"content": [{"top_logprobs": top}]}}]}

    def _generate(self, body):
        ids, wanted = body["input_ids"][: self.cut_at], body.get("token_ids_logprob")
        top = wanted and list(zip(self._scores(wanted, ids, body.get("lora_path")), wanted, wanted, strict=True))
        facts = {"prompt_tokens": len(ids), "finish_reason": {"type": self.finish}, "output_token_ids_logprobs": [top]}
        return {"text": "Fine.", "meta_info": facts}

    def _completion(self, body):
        wanted = [token for token, _ in body["logit_bias"]]
        logprobs = self._scores(wanted, body["prompt"])
        top = [{"id": token, "prob": math.exp(each)} for token, each in zip(wanted, logprobs, strict=True)]
        reply = {"model": "judge", "truncated": len(body["prompt"]) > (self.cut_at or math.inf), "tokens_evaluated": 9}
        chosen = {"id": wanted[0], "logprob": logprobs[0], "top_probs": top}
        return reply | {"completion_probabilities": [chosen], "timings": {"cache_n": 0, "predicted_n": 1}}
