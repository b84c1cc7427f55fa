"""Any other OpenAI-compatible API, such as OpenAI's own or DeepSeek's, read through its top-k logprobs."""

import json
import math
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ...errors import VerifierWarning
from ...scale import Scale
from ..base import Analysis, Prompt, PromptRefused, Reading, Refused
from .engine import DEFAULT_MAX_ERROR, Engine, ServedModel, chat_content
from .pool import Pool
from .replies import (
    NO_LOGPROBS_ADVICE,
    NO_THINKING_ADVICE,
    Cost,
    Json,
    cut_prompt_error,
    ran_out_of_tokens,
    usage_cost,
)
from .top_k import (
    NO_SCORE_TOKEN,
    REPLY_TOKENS,
    TOP_K,
    Message,
    Position,
    after_thoughts,
    conversation,
    read_top_k,
    whole_analysis,
)

T = TypeVar("T")
Result = TypeVar("Result", Reading, Analysis)
Body = dict[str, Json]

_SCORES_WATCHED_FOR_CERTAINTY = 32
_SMALL_NUMBER = re.compile(r"(?<![\w./-])\d{1,2}(?!\w|\.\d)")

# Real tokenizers take more tokens than this finds, for all but odd text.
_WORD_PIECE = re.compile(r"[A-Za-z]{1,12}|\d{1,3}|[^\x00-\x7f]{1,3}|[^\w\s]{1,4}")
_FITS_ANY_CONTEXT_BYTES = 512
_PADDING = " one two three four five six seven eight"
_LEAST_TOKENS_OF_PADDING = 5


class ChatApiEngine(Engine):
    stored_name = "ChatApiEngine"

    def __init__(self, pool: Pool, model: ServedModel) -> None:
        super().__init__(pool, model)
        self._score_dialect = Dialect()
        self._analysis_dialect = Dialect()
        self._cut_detector = CutDetector(known_to_cut=self._is_ollama())
        self._gave_logprobs = False
        self._provider: str | None = None
        self._were_certain: list[bool] = []

    @property
    def context(self) -> float:
        card = self.model.card
        return card.get("context_length") or card.get("context_window") or self.model.context

    def read(self, prompt: Prompt, scale: Scale) -> Reading:
        def parse(sent: Body, reply: Json) -> Reading:
            self._check_provider(reply.get("provider"))
            self._check_room(sent, scale)
            positions = self._positions(reply["choices"][0], sent)
            return read_top_k(positions, prompt, scale, self.model.max_error, **usage_cost(reply))

        messages = conversation(prompt, for_a_score=True)
        options = {"logprobs": True, "top_logprobs": TOP_K, "seed": 0, "max_tokens": REPLY_TOKENS}
        reading = self._chat_unless_cut(self._score_dialect, messages, options, parse, prompt.group)
        if len(messages) > 1:
            self._watch_certainty(reading)
        return reading

    def analyse(self, prompt: Prompt, max_tokens: int, seed: int) -> Analysis:
        def parse(sent: Body, reply: Json) -> Analysis:
            choice = reply["choices"][0]
            cut_off = ran_out_of_tokens(choice["finish_reason"])
            return whole_analysis(_thoughts_and_answer(choice), cut_off, **usage_cost(reply))

        messages = conversation(prompt, for_a_score=False)
        options = {"seed": seed, "max_tokens": max_tokens}
        return self._chat_unless_cut(self._analysis_dialect, messages, options, parse, prompt.group)

    def _chat_unless_cut(
        self,
        dialect: "Dialect",
        messages: list[Message],
        options: Body,
        parse: Callable[[Body, Json], Result],
        group: int,
    ) -> Result:
        """Ask, and raise if the server cut the prompt. The result's cost includes what it took to tell."""
        result = self._chat(dialect, messages, options, parse, group)
        probe_options = options | {"max_tokens": min(options["max_tokens"], REPLY_TOKENS)}
        probe_costs: list[Cost] = []

        def count_tokens(probe: Sequence[Message]) -> int:
            cost = self._chat(dialect, probe, probe_options, lambda sent, reply: usage_cost(reply), group)
            probe_costs.append(cost)
            return cost["prompt_tokens"]

        self._cut_detector.check(messages, result.prompt_tokens, options["max_tokens"], count_tokens)
        for cost in probe_costs:
            result = replace(
                result,
                prompt_tokens=result.prompt_tokens + cost["prompt_tokens"],
                computed_tokens=result.computed_tokens + cost["computed_tokens"],
                output_tokens=result.output_tokens + cost["output_tokens"],
            )
        return result

    def _chat(
        self,
        dialect: "Dialect",
        messages: Sequence[Message],
        options: Body,
        parse: Callable[[Body, Json], T],
        group: int,
    ) -> T:
        """Ask, and reword the request for as long as a refusal shows how."""
        body = {
            "model": self.model.name,
            "messages": [{"role": role, "content": chat_content(pieces)} for role, pieces in messages],
            # Some APIs report logprobs after the temperature and top-p, so both must leave the distribution alone.
            "temperature": 1.0,
            "top_p": 1.0,
            **options,
        }
        while True:
            sent = dialect.translate(body, self.model.extra_body)
            try:
                return self.pool.call("chat/completions", sent, partial(parse, sent), group)
            except PromptRefused:
                raise
            except Refused as refusal:
                # Another thread may have learnt from the same refusal already.
                if dialect.translate(body, self.model.extra_body) == sent:
                    dialect.learn(refusal, sent)
                if dialect.translate(body, self.model.extra_body) == sent:
                    raise

    def _positions(self, choice: Json, sent: Body) -> Sequence[Position]:
        cut_off = ran_out_of_tokens(choice.get("finish_reason"))
        thoughts, answer = _thoughts_and_answer(choice)
        logprobs = choice.get("logprobs") or {}
        if logprobs.get("tokens") and not logprobs.get("content"):
            if sent["logprobs"] is True and not isinstance(logprobs.get("top_logprobs"), list):
                self._score_dialect.put_the_count_in_logprobs(TOP_K)
                raise Refused("the API takes a number in logprobs; leave that field out of extra_body")
            positions = _from_parallel_lists(logprobs, logprobs.get("top_logprobs") or choice.get("top_logprobs"))
        else:
            positions = [
                (position["token"], [(top["token"], top["logprob"]) for top in position.get("top_logprobs") or []])
                for position in logprobs.get("content") or []
            ]
        if any(likeliest for _, likeliest in positions):
            self._gave_logprobs = True
            return after_thoughts(positions, thoughts, answer)
        if not answer and (thoughts or cut_off):
            raise Refused(f"{self.model.name} spent its reply on thinking, and gave no score; {NO_THINKING_ADVICE}")
        if answer and not self._gave_logprobs:
            raise Refused(f"{self.model.name} gives no logprobs of its likeliest tokens; {NO_LOGPROBS_ADVICE}")
        raise ValueError("it has no logprobs")

    def _check_room(self, sent: Body, scale: Scale) -> None:
        """Say now what `max_error` would say in the middle of a run, unless the user has chosen so few logprobs."""
        shown = sent.get("top_logprobs") or TOP_K
        is_chosen = "top_logprobs" in self.model.extra_body or self.model.max_error > DEFAULT_MAX_ERROR
        if shown < TOP_K and 2 * shown < len(scale) and not is_chosen:
            raise Refused(
                f"the API allows only {shown} top_logprobs, too few for {len(scale)} scores; "
                "set scale='yes_no' or scale='digits', or raise max_error"
            )

    def _check_provider(self, provider: object) -> None:
        """Refuse a mix of OpenRouter's providers, which quantise a model differently and so score differently."""
        if not isinstance(provider, str):
            return
        self._provider = self._provider or provider
        is_unpinned = "/" in self.model.name and "provider" not in self.model.extra_body
        if is_unpinned or provider != self._provider:
            pin = json.dumps({"provider": {"only": [self._provider], "allow_fallbacks": False}})
            raise Refused(f"the API shares requests among providers whose scores differ; pin one with extra_body={pin}")

    def _watch_certainty(self, reading: Reading) -> None:
        watched = _SCORES_WATCHED_FOR_CERTAINTY
        if len(self._were_certain) >= watched:
            return
        self._were_certain.append(max(reading.probabilities) > 0.9999 * reading.mass)
        if len(self._were_certain) == watched and sum(self._were_certain) > 0.9 * watched:
            warnings.warn(
                f"after an analysis, {self.model.name} is almost always certain of one score, so attempts tie "
                "or differ by noise; set reasoning_tokens=0, raise repeats, or make it another model's analyst",
                VerifierWarning,
                stacklevel=2,
            )

    def _is_ollama(self) -> bool:
        card = self.model.card
        return (
            "ollama" in card
            or card.get("owned_by") in ("library", "ollama")
            or self.model.name.endswith(":latest")
            or ":11434/" in self.pool.replicas[0].url
        )


class Dialect:
    """Where an API departs from OpenAI's first request format, learnt from its refusals.

    No change alters the distribution that is asked for.
    """

    def __init__(self) -> None:
        # A field whose value is `None` is left out. The dictionary is replaced whole, as threads share it.
        self._changes: Body = {}
        self._length_field = "max_tokens"

    def translate(self, body: Body, extra_body: Body) -> Body:
        """Give `body` as this API takes it, with the user's fields, which may override all but the reply's length."""
        changed = {name: value for name, value in (body | self._changes).items() if value is not None}
        length = changed.pop("max_tokens")
        return {**changed, **extra_body, self._length_field: length}

    def put_the_count_in_logprobs(self, count: int) -> None:
        """Ask for logprobs as Together wants."""
        self._changes = self._changes | {"logprobs": count, "top_logprobs": None}

    def learn(self, refusal: Refused, sent: Body) -> None:
        """Make the one change that `refusal` calls for, if it calls for any."""
        said = refusal.said.lower()
        is_invalid = refusal.status in (400, 422)
        is_about_logprobs = "logprobs" in said and "logprobs" in sent
        count_field = "top_logprobs" if "top_logprobs" in sent else "logprobs"
        numbers = [int(number) for number in _SMALL_NUMBER.findall(said)]
        limits = [number for number in numbers if 1 < number < (sent.get(count_field) or 0)]
        # GPT-5 gives logprobs only with reasoning off, and says so with a 403.
        if refusal.status == 403:
            is_about_reasoning = is_about_logprobs or "reasoning" in said or "gpt-5" in sent["model"]
        else:
            is_about_reasoning = is_about_logprobs and "reasoning" in said

        if "max_completion_tokens" in said and "max_tokens" in sent:
            self._length_field = "max_completion_tokens"
        elif is_invalid and is_about_logprobs and limits:
            self._changes = self._changes | {count_field: max(limits)}
        elif is_about_reasoning and "reasoning_effort" not in sent:
            self._changes = self._changes | {"reasoning_effort": "none"}
        elif is_invalid and is_about_logprobs and count_field == "top_logprobs":
            self.put_the_count_in_logprobs(sent[count_field])
        elif is_invalid:
            # Anthropic takes only one of the first two, and either's default leaves the distribution alone.
            named = [name for name in ("top_p", "temperature", "seed") if name in sent and name in said]
            if named:
                self._changes = self._changes | {named[0]: None}


class CutDetector:
    """Tells whether an API that shows no tokenizer has read a whole prompt.

    A whole prompt's count of tokens grows when words are added to its first message, and a cut one's does not.
    That takes another request, so it is tried only if the count is suspect, or the server is known to cut.
    """

    def __init__(self, known_to_cut: bool) -> None:
        self._known_to_cut = known_to_cut
        self._fewest_tokens_a_piece = 0.9
        self._longest_whole_prompt = 0
        self._highest_count = 0, 0  # Tokens and word pieces.
        self._count_of_a_short_prompt: int | None = None
        self._count_varies = False

    def check(
        self,
        messages: Sequence[Message],
        tokens_read: int,
        reply_tokens: int,
        count_tokens: Callable[[Sequence[Message]], int],
    ) -> None:
        """Raise if `messages` were cut. `tokens_read` came with their reply, and `count_tokens` asks about others."""
        if not tokens_read:
            return
        contents = [piece for _, pieces in messages for piece in pieces]
        texts = [piece for piece in contents if isinstance(piece, str)]
        text = "".join(texts)
        word_pieces = max(1, len(_WORD_PIECE.findall(text)))
        if self._count_of_a_short_prompt not in (None, tokens_read):
            self._count_varies = True
        if len(texts) == len(contents) and len(text.encode(errors="replace")) < _FITS_ANY_CONTEXT_BYTES:
            self._count_of_a_short_prompt = tokens_read
            self._fewest_tokens_a_piece = min(self._fewest_tokens_a_piece, max(0.4, 0.9 * tokens_read / word_pieces))
            return
        if tokens_read == self._count_of_a_short_prompt and not self._count_varies:
            return  # Some gateways give one figure for every prompt.
        if not self._is_suspect(tokens_read, reply_tokens, word_pieces):
            return

        (role, first), *later = messages
        padded_count = count_tokens([(role, [*first, _PADDING]), *later])
        if padded_count >= tokens_read + _LEAST_TOKENS_OF_PADDING:
            self._longest_whole_prompt = max(self._longest_whole_prompt, tokens_read)
            return
        short_count = count_tokens([("user", ["Hello."])])
        if short_count != padded_count:
            raise cut_prompt_error(tokens_read)
        self._count_of_a_short_prompt = short_count
        self._count_varies = False

    def _is_suspect(self, tokens_read: int, reply_tokens: int, word_pieces: int) -> bool:
        highest_count, its_word_pieces = self._highest_count
        self._highest_count = max(self._highest_count, (tokens_read, word_pieces))
        is_stuck = tokens_read == highest_count and abs(word_pieces - its_word_pieces) > 16
        is_round = _is_a_usual_limit(tokens_read) or _is_a_usual_limit(tokens_read + reply_tokens)
        is_at_a_limit = (is_stuck or is_round) and tokens_read > self._longest_whole_prompt
        return self._known_to_cut or is_at_a_limit or tokens_read < self._fewest_tokens_a_piece * word_pieces


def _is_a_usual_limit(tokens: int) -> bool:
    """Whether `tokens` is within 4 of a multiple of 512 or 1,000."""
    return tokens > 500 and any((tokens + 4) % step <= 8 for step in (512, 1000))


def _thoughts_and_answer(choice: Json) -> tuple[str | None, str | None]:
    message = choice.get("message") or {}
    return message.get("reasoning_content") or message.get("reasoning"), message.get("content")


def _from_parallel_lists(logprobs: Json, likeliest: Json) -> list[Position]:
    """Read Together's layout, which gives the likeliest tokens of each position, or only of the first."""
    sampled = list(zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True))
    if isinstance(likeliest, dict):
        first_token, first_logprob = sampled[0]
        is_of_the_first = math.isclose(likeliest.get(first_token, math.inf), first_logprob, abs_tol=1e-3)
        later = [{token: logprob, NO_SCORE_TOKEN: -math.inf} for token, logprob in sampled[1:]]
        likeliest = [likeliest, *later] if is_of_the_first else None
    tops = likeliest or [{}] * len(sampled)
    return [(token, list(top.items())) for (token, _), top in zip(sampled, tops, strict=True)]
