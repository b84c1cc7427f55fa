"""An analysis that the judge samples before its score, and then reads as the start of its reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..backends.base import Analysis, Analyst, Identified, Prompt
from ..text import escape, without_think_tags
from ..usage import Usage
from .cache import CacheNamespace, ScoreCache, cache_key, check_length
from .own_scores import without_score_tags, without_verdicts
from .prompts import Query, Question

GroupQueries = dict[Question, list[Query]]


class Draw(NamedTuple):
    """One analysis to sample. Its prompt has no prefill, so the two scores of a pair share it."""

    prompt: Prompt
    repeat: int

    @classmethod
    def of(cls, question: Question, query: Query) -> "Draw":
        return cls(replace(query.prompt, prefill=""), question.sample)


@dataclass(frozen=True)
class Reasoner:
    analyst: Analyst
    max_tokens: int
    seed: int

    def add_analyses(
        self, groups: Sequence[GroupQueries], cache: ScoreCache | None
    ) -> tuple[list[GroupQueries], list[Usage]]:
        """Put an analysis in front of each query's prefill, and say what each group's analyses cost."""
        draws = [Draw.of(question, query) for group in groups for question, row in group.items() for query in row]
        texts, written = self._sample(list(dict.fromkeys(draws)), cache)

        analysed: list[GroupQueries] = [{} for _ in groups]
        for group, new_group in zip(groups, analysed, strict=True):
            for question, row in group.items():
                new_group[question] = [_with_analysis(query, texts[Draw.of(question, query)]) for query in row]
        usage = [Usage() for _ in groups]
        for draw, analysis in written.items():
            usage[draw.prompt.group] += _cost(analysis)
        return analysed, usage

    def _sample(self, draws: Sequence[Draw], cache: ScoreCache | None) -> tuple[dict[Draw, str], dict[Draw, Analysis]]:
        """Give every draw's text, and the analyses that had to be written for that."""
        namespace = None
        if cache and draws and isinstance(self.analyst, Identified):
            namespace = CacheNamespace(cache, self.analyst, self.analyst.identity)
        model = namespace.name if namespace else None
        seeds = {draw: self._seed_of(draw) for draw in draws}
        keys = {draw: cache_key(["analysis", model, self.max_tokens, seeds[draw]], draw.prompt) for draw in draws}
        texts = cache.get(keys.values()) if cache else {}

        # Two groups may hold the same prompt, which is then written once.
        missing: dict[bytes, Draw] = {}
        for draw in draws:
            if keys[draw] not in texts:
                missing.setdefault(keys[draw], draw)
        written: Sequence[Analysis] = []
        if missing:
            written, new_texts = self._write(missing, [seeds[draw] for draw in missing.values()], namespace)
            texts |= new_texts
        return {draw: texts[keys[draw]] for draw in draws}, dict(zip(missing.values(), written, strict=True))

    def _write(
        self, draws: Mapping[bytes, Draw], seeds: list[int], namespace: CacheNamespace | None
    ) -> tuple[list[Analysis], dict[bytes, str]]:
        prompts = [draw.prompt for draw in draws.values()]
        if namespace:
            return namespace.fill(list(draws), self.analyst.analyse, (prompts, self.max_tokens, seeds), _as_prefill)
        written = list(self.analyst.analyse(prompts, self.max_tokens, seeds))
        check_length(written, prompts)
        return written, dict(zip(draws, map(_as_prefill, written), strict=True))

    def _seed_of(self, draw: Draw) -> int:
        """A seed follows from the content, so that a reward depends neither on its batch nor on its rank."""
        return int.from_bytes(cache_key([self.seed, draw.repeat], draw.prompt)[:4]) >> 1


def _as_prefill(analysis: Analysis) -> str:
    """Thoughts count as analysis, whether or not their block was closed. A score that the writer gave does not."""
    return escape(without_score_tags(without_think_tags(analysis.text))).strip()


def _with_analysis(query: Query, text: str) -> Query:
    analysis = without_verdicts(text, query.scale)  # Only now, since a cache may hold analyses with their verdicts.
    prefill = f"{analysis}\n\n{query.prompt.prefill}" if analysis else query.prompt.prefill
    return replace(query, prompt=replace(query.prompt, prefill=prefill), analysis=analysis)


def _cost(analysis: Analysis) -> Usage:
    return Usage(
        prompt_tokens=analysis.prompt_tokens,
        computed_tokens=analysis.computed_tokens,
        output_tokens=analysis.output_tokens,
        reasoning_tokens=analysis.output_tokens,
        cut_off_analyses=int(analysis.cut_off),
    )
