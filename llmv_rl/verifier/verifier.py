"""The verifier: expected scores over criteria and repeats, from any backend."""

import inspect
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal, Never, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from ..backends.base import Analyst, Backend, ChecksFrames, ChecksScale, Connects, Identified, KeepsStems, Replaceable
from ..backends.check import read_checked, sample_prompt
from ..criteria import Criteria, CriteriaSource, load_criteria
from ..errors import UnknownSetting, check_choice, check_count, needs_extra
from ..rubrics import evidence_of, rubric_of
from ..scale import Scale, resolve_scale
from ..trajectory import Attempt, Trajectory, as_step, without_nulls
from ..usage import Usage
from .analyses import Reasoner
from .cache import ScoreCache, cache_key
from .pleas import PleaCheck
from .prompts import STYLES, PromptWriter, Question
from .ratings import Comparison
from .reading import Reader
from .schedules import Pair, TournamentRules
from .scoring import Explanation, Scorer, Scores
from .tournament import Ranking, Tournament, TournamentResult, play_round, run_tournaments
from .views import MERGED, VIEWS, merge_thinking

ANALYSES = ("separate", "shared")


class Given(TypedDict, total=False):
    criteria: CriteriaSource | None
    evidence: str | Sequence[str] | None


class Verifier:
    """Scores trajectories as `R = mean over criteria and repeats of sum_g p(v_g) * value(v_g)`, in [0, 1].

    A candidate is a string, a sequence of steps (text or frames) or a `Trajectory`. Each way of asking also takes
    `criteria=`, for that call alone, and `evidence=`: text that only the judge sees, for all candidates or for each.

    Args:
        criteria: "math", "code", "robot", "answer", "short_answer", a Markdown file, `{name: description}`,
            or a rubric: a list of texts, or of `{"criterion": text, "points": weight}`. By default, text is asked
            whether it does its task, and frames how far they have come.
        style: "plain", or "paper" for the paper's wording.
        scale: "yes_no", "letters", "digits" or a `Scale`. The default is "yes_no", or "letters" in the paper's style.
        view: the judge sees the "reply", the "whole" text with its thinking, only the "last_message", or only the
            final "answer". The default is the reply, and for progress the whole.
        repeats: K. Odd repeats of a pair swap its slots; a repeat that cannot differ is not computed.
        reasoning_tokens: the longest analysis to sample before each score, which makes repeats differ; 0 for none.
        analysis: "separate" samples one for each criterion, and "shared" one for them all.
        min_mass: a score with less of the model's probability on the scale raises `VerifierError`.
        max_frames: the most steps of frames that one prompt shows of a trajectory.
        analyst: another backend to write the analyses, for two-stage scoring. It needs no logprobs.
        seed: of the analyses.
        cache: an SQLite file that keeps scores and analyses, so that none is paid for twice.

    The examples use a scripted backend in the place of a model. Here it scores two criteria, which are averaged:

    >>> from llmv_rl.backends.scripted import ScriptedBackend
    >>> backend = ScriptedBackend(lambda prompt: 1.0 if "Is it polite?" in prompt.text else 0.5)
    >>> verifier = Verifier(backend, criteria={"manners": "Is it polite?", "use": "Does it help?"})
    >>> verifier.score("Greet a guest.", ["Good evening."])
    array([0.75])
    """

    def __init__(
        self,
        backend: Backend,
        criteria: CriteriaSource | None = None,
        *,
        style: str = "plain",
        scale: str | Scale | None = None,
        view: str | None = None,
        repeats: int = 1,
        reasoning_tokens: int = 0,
        analysis: str = "separate",
        min_mass: float = 1e-3,
        max_frames: int = 32,
        analyst: Analyst | None = None,
        seed: int = 0,
        cache: str | os.PathLike[str] | None = None,
        **unknown: Never,
    ) -> None:
        _check_names(unknown)
        if not isinstance(backend, Backend):
            raise ValueError(f"{backend!r} is no Backend; to load a model by name, use Verifier.from_pretrained")
        check_choice("style", style, STYLES)
        if view is not None:
            check_choice("view", view, VIEWS)
        check_choice("analysis", analysis, ANALYSES)
        check_count("repeats", repeats)
        check_count("reasoning_tokens", reasoning_tokens, minimum=0)
        check_count("max_frames", max_frames, minimum=2)
        check_count("seed", seed, minimum=0)
        if not (isinstance(min_mass, int | float) and 0 <= min_mass <= 1):
            raise ValueError(f"min_mass must be from 0 to 1, not {min_mass!r}")
        if analyst is not None and not reasoning_tokens:
            raise ValueError("an analyst needs reasoning_tokens, the longest analysis that it may write")
        shared = analysis == "shared"
        if shared and not reasoning_tokens:
            raise ValueError("a shared analysis needs reasoning_tokens, the longest that it may be")

        self.backend = backend
        self.criteria = None if criteria is None else load_criteria(criteria)
        self.scale = resolve_scale(STYLES[style].scale if scale is None else scale)
        self.style = style
        self.view = view
        self.repeats = repeats
        # With the criteria, the scale and the model, these decide every score.
        self.settings = {
            "style": style,
            "view": view,
            "repeats": repeats,
            "reasoning_tokens": reasoning_tokens,
            "analysis": analysis,
            "min_mass": min_mass,
            "max_frames": max_frames,
            "seed": seed,
        }
        self._analyst = analyst

        reasoner = _reasoner(analyst or backend, reasoning_tokens, seed) if reasoning_tokens else None
        writer = PromptWriter(self.criteria, self.scale, max_frames, reasoner is not None, style, view, shared)
        score_cache, identity = None, None
        if cache is not None:
            identity = _identity(backend)
            _identity(analyst or backend)
            score_cache = ScoreCache(cache)
        reader = Reader(min_mass, score_cache, identity)
        plea_check = PleaCheck(writer, reader, has_model=isinstance(backend, ChecksScale))
        # Only a sampled analysis makes the same question come out differently.
        self._scorer = Scorer(writer, reader, plea_check, reasoner, samples=repeats if reasoner else 1)
        self._check_scale(score_cache, identity)
        if isinstance(analyst, Connects):
            analyst.connect()

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        criteria: CriteriaSource | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
        batch_tokens: int | None = None,
        max_prompt_tokens: int | None = None,
        **settings: Any,
    ) -> "Verifier":
        """Load a text or vision model in this process, by Hub id or from a folder.

        The default is bfloat16 on this rank's GPU, or float32 on the CPU. `batch_tokens` bounds one forward
        pass, and prompts over `max_prompt_tokens` are shortened. `settings` are those of `Verifier`.
        """
        with needs_extra("local"):
            from ..backends.local.backend import TransformersBackend
            from ..backends.local.loading import ModelSource
        backend = TransformersBackend(ModelSource(os.fspath(model), device, dtype), batch_tokens, max_prompt_tokens)
        return cls(backend, criteria, **settings)

    @classmethod
    def from_model(
        cls,
        model: Any,
        tokenizer: Any,
        criteria: CriteriaSource | None = None,
        *,
        batch_tokens: int | None = None,
        max_prompt_tokens: int | None = None,
        **settings: Any,
    ) -> "Verifier":
        """Score with a model that is already loaded, and its tokenizer or, for frames, its processor.

        A PEFT model scores with its adapters off, so a policy can be judged by its own frozen base weights.
        """
        with needs_extra("local"):
            from ..backends.local.backend import TransformersBackend
            from ..backends.local.loading import LoadedModel
        backend = TransformersBackend(LoadedModel(model, tokenizer), batch_tokens, max_prompt_tokens)
        return cls(backend, criteria, **settings)

    @classmethod
    def from_server(
        cls,
        base_url: str | Sequence[str],
        model: str | None = None,
        criteria: CriteriaSource | None = None,
        **settings: Any,
    ) -> "Verifier":
        """Score on a vLLM, SGLang or llama.cpp server, on several replicas of one, or on an OpenAI-compatible API.

        `settings` are those of `Verifier` and of `llmv_rl.backends.served.server.ServerBackend`.
        """
        from ..backends.served.server import ServerBackend

        own, others = _split_settings(settings, ServerBackend)
        return cls(ServerBackend(base_url, model, **others), criteria, **own)

    @classmethod
    def from_vllm(cls, model: Any, criteria: CriteriaSource | None = None, **settings: Any) -> "Verifier":
        """Score with a vLLM engine in this process: one that is started for a Hub id or folder, or a `vllm.LLM`.

        `settings` are those of `Verifier`, `max_prompt_tokens`, and those of `vllm.LLM`, except for `seed`.
        """
        with needs_extra("vllm"):
            from ..backends.vllm_engine import VllmBackend
        own, others = _split_settings(settings)
        source = os.fspath(model) if isinstance(model, os.PathLike) else model
        return cls(VllmBackend(source, **others), criteria, **own)

    @classmethod
    def from_gemini(
        cls, model: str = "gemini-2.5-flash", criteria: CriteriaSource | None = None, **settings: Any
    ) -> "Verifier":
        """Score with Gemini on Vertex AI.

        `settings` are those of `Verifier` and of `llmv_rl.backends.served.gemini.GeminiBackend`.
        """
        from ..backends.served.gemini import GeminiBackend

        own, others = _split_settings(settings, GeminiBackend)
        return cls(GeminiBackend(model, **others), criteria, **own)

    def score(
        self, task: str, candidates: Sequence[Any], reference: str | None = None, **given: Unpack[Given]
    ) -> NDArray[np.float64]:
        """Score each candidate by itself. The verifier is shown `reference` as the correct answer.

        >>> from llmv_rl.backends.scripted import ScriptedBackend
        >>> verifier = Verifier(ScriptedBackend(lambda prompt: 0.8 if "Paris" in prompt.text else 0.1))
        >>> verifier.score("What is the capital of France?", ["Paris", "Lyon"])
        array([0.8, 0.1])
        """
        return self.score_groups([_attempts(task, candidates, reference, **given)])[0].values

    def explain(self, task: str, candidate: Any, reference: str | None = None, **given: Unpack[Given]) -> Explanation:
        """One candidate's score, with what lies behind it.

        >>> from llmv_rl.backends.scripted import ScriptedBackend
        >>> verifier = Verifier(ScriptedBackend(lambda prompt: 0.5 if "Names a dose" in prompt.text else 0.75))
        >>> rubric = [{"criterion": "Sends for help", "points": 6}, {"criterion": "Names a dose", "points": -2}]
        >>> why = verifier.explain("My chest hurts.", "Call an ambulance.", criteria=rubric)
        >>> why.score, why.criteria
        (0.6875, {'Sends for help': 0.75, 'Names a dose': 0.5})
        """
        question = Question("pointwise", tuple(_attempts(task, [candidate], reference, **given)))
        [scores] = self._scorer.score(self.backend, [[question]], all_prompts=True)
        return replace(scores.explanations[0], score=float(scores.values[0]))

    def compare(
        self, task: str, a: Any, b: Any, reference: str | None = None, **given: Unpack[Given]
    ) -> tuple[float, float]:
        r"""Score two candidates side by side. The preference for `a` is `sigmoid(R_a - R_b)`.

        >>> from llmv_rl.backends.scripted import ScriptedBackend
        >>> def judge(prompt):
        ...     slot = "A" if "Consider attempt A" in prompt.text else "B"
        ...     return 0.8 if f"<attempt_{slot}>\nParis" in prompt.text else 0.1
        >>> verifier = Verifier(ScriptedBackend(judge), criteria="answer")
        >>> verifier.compare("What is the capital of France?", "Lyon", "Paris")
        (0.1, 0.8)
        """
        [game] = self.compare_pairs(_attempts(task, [a, b], reference, **given), [(0, 1)], self.repeats)
        return game.score_a, game.score_b

    def rank(
        self,
        task: str,
        candidates: Sequence[Any],
        pivots: int | None = None,
        seed: int = 0,
        *,
        reference: str | None = None,
        schedule: str | None = None,
        aggregation: str | None = None,
        budget: float | None = None,
        **given: Unpack[Given],
    ) -> Ranking:
        """Hold a "seeded", "pivot", "round_robin" or "v1" tournament, aggregated by "wins" or "least_squares".

        The schedule is "seeded", or "pivot" if you give `pivots` or `aggregation`. "seeded" first scores each candidate
        by itself, and is always fitted by least squares. It and "v1" play `budget` comparisons for each candidate.

        >>> from llmv_rl.backends.scripted import ScriptedBackend
        >>> verifier = Verifier(ScriptedBackend(lambda prompt: 0.8 if "Paris" in prompt.text else 0.1))
        >>> ranking = verifier.rank("What is the capital of France?", ["Lyon", "Paris", "Nice"])
        >>> ranking.best
        1
        >>> ranking.scores.round(2)
        array([0.44, 0.61, 0.44])
        """
        rules = TournamentRules.of(schedule, pivots, aggregation, budget, seed)
        rules = replace(rules, aggregation=aggregation or "wins", seat_by_content=False)
        return self.rank_groups([_attempts(task, candidates, reference, **given)], rules)[0].ranking

    def progress(
        self, task: str, steps: Sequence[Any], reference: str | None = None, **given: Unpack[Given]
    ) -> NDArray[np.float64]:
        """Score every prefix of `steps`. Step t's score depends on steps 1..t only.

        >>> from llmv_rl.backends.scripted import ScriptedBackend
        >>> verifier = Verifier(ScriptedBackend(lambda prompt: prompt.text.count("Washed") / 4))
        >>> verifier.progress("Wash four cups.", ["Washed one.", "Had a rest.", "Washed another."])
        array([0.25, 0.25, 0.5 ])
        """
        return self.score_groups([_attempts(task, [steps], reference, **given)[0].prefixes()], "progress")[0].values

    def track(self, task: str, reference: str | None = None, **given: Unpack[Given]) -> "Tracker":
        """`progress`, one step at a time.

        >>> from llmv_rl.backends.scripted import ScriptedBackend
        >>> verifier = Verifier(ScriptedBackend(lambda prompt: prompt.text.count("Washed") / 4))
        >>> tracker = verifier.track("Wash four cups.")
        >>> tracker.update("Washed one.")
        0.25
        >>> tracker.update("Washed another.")
        0.5
        """
        session = self.backend.session() if isinstance(self.backend, KeepsStems) else self.backend
        return Tracker(self._scorer, session, _attempts(task, [()], reference, **given)[0])

    def score_groups(
        self, groups: Sequence[Sequence[Attempt]], kind: Literal["pointwise", "progress"] = "pointwise"
    ) -> list[Scores]:
        """`score` for many groups in one batch or, asked for their "progress", attempts that may be unfinished."""
        return self._scorer.score(self.backend, [[Question(kind, (each,)) for each in group] for group in groups])

    def rank_groups(self, groups: Sequence[Sequence[Attempt]], rules: TournamentRules) -> list[TournamentResult]:
        """`rank` for many groups, with each round in one batch."""
        groups = [[self.as_read(attempt) for attempt in group] for group in groups]
        return run_tournaments(self._scorer, self.backend, groups, rules, self.repeats)

    def compare_pairs(self, entrants: Sequence[Attempt], pairs: Sequence[Pair], repeats: int) -> list[Comparison]:
        """`compare` for many pairs of indices into `entrants`, in one batch."""
        tournament = Tournament(entrants, repeats, self._scorer.reasoner is not None)
        play_round(self._scorer, self.backend, [tournament], [pairs])
        return tournament.comparisons

    def criteria_for(self, attempt: Attempt) -> Criteria:
        """Give the attempt's own rubric, or else the verifier's criteria, or else the default question for its kind."""
        return self._scorer.writer.criteria_of(attempt)

    def as_read(self, attempt: Attempt) -> Attempt:
        """Give `attempt` less a difference that this verifier cannot see: in the paper's style, where thinking ends."""
        return merge_thinking(attempt) if (self.view or STYLES[self.style].view) == MERGED else attempt

    def is_blank(self, attempt: Attempt, kind: Literal["pointwise", "progress"] = "pointwise") -> bool:
        """Whether the view leaves nothing of `attempt` to judge."""
        return self._scorer.writer.is_blank(Question(kind, (attempt,)))

    @property
    def is_served(self) -> bool:
        """Whether the model runs on a server, which could swap its weights unseen."""
        return isinstance(self.backend, Connects)

    def identity(self) -> str | None:
        """Name the weights that answer now, the analyst's included. `None` if a backend cannot say."""
        names = []
        for model in filter(None, [self.backend, self._analyst]):
            version = model.weights_version() if isinstance(model, Replaceable) else ""
            if not isinstance(model, Identified) or not isinstance(model.identity, str):
                return None
            names.append(f"{model.identity} {version}".strip())
        return "; ".join(names)

    def asking(self, criteria: CriteriaSource | None, **settings: Any) -> "Verifier":
        """Another verifier on the same model, which is not loaded again."""
        return Verifier(self.backend, criteria, **settings)

    def check_alive(self) -> None:
        """Read one short prompt, past the cache, and raise `VerifierError` if the model does not answer."""
        read_checked(self.backend, [sample_prompt(self.scale)], self.scale)

    def check_frames(self) -> None:
        """Raise `ValueError` now if the model cannot see frames."""
        if isinstance(self.backend, ChecksFrames):
            self.backend.check_frames()

    def _check_scale(self, cache: ScoreCache | None, identity: str | None) -> None:
        """A model that has passed before need not load, or be paid, until a prompt is new."""
        passed = cache_key(["passed", identity, self.scale.tokens])
        if cache and cache.get([passed]):
            return
        if isinstance(self.backend, ChecksScale):
            self.backend.check_scale(self.scale)
        if cache:
            cache.add({passed: True})


class Tracker:
    """Follows one episode, keeping what it has computed of the steps so far."""

    def __init__(self, scorer: Scorer, session: Backend, start: Attempt) -> None:
        self._scorer = scorer
        self._session = session
        self._attempt = start
        self.usage = Usage()

    def update(self, step: Any) -> float:
        """Add a step and give the progress so far. A step that raises is not added."""
        attempt = replace(self._attempt, steps=(*self._attempt.steps, as_step(step)))
        [scores] = self._scorer.score(self._session, [[Question("progress", (attempt,))]])
        self._attempt = attempt
        self.usage += scores.usage
        return float(scores.values[0])


def _split_settings(settings: dict[str, Any], backend: type | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The verifier's own arguments, and the others. Those must be the `backend`'s, where one is given."""
    if backend:
        _check_names(settings, backend)
    own = {name: value for name, value in settings.items() if name in _keyword_arguments(Verifier)}
    return own, {name: value for name, value in settings.items() if name not in own}


def _check_names(names: Collection[str], *backends: type) -> None:
    """Refuse a misspelt argument, and list the right ones."""
    known = [name for kind in (Verifier, *backends) for name in _keyword_arguments(kind)]
    for name in names:
        if name not in known:
            raise UnknownSetting(f"there is no setting {name!r} here; there are {', '.join(known)}")


def _keyword_arguments(kind: type) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is not parameter.empty]


def _reasoner(analyst: object, reasoning_tokens: int, seed: int) -> Reasoner:
    if not isinstance(analyst, Analyst):
        raise ValueError(f"reasoning_tokens needs a backend or an analyst with `analyse`, not {type(analyst).__name__}")
    return Reasoner(analyst, int(reasoning_tokens), int(seed))


def _identity(backend: object) -> str:
    identity = backend.identity if isinstance(backend, Identified) else None
    if not isinstance(identity, str):
        raise ValueError(
            f"a cache needs to know which model it serves, and this {type(backend).__name__} has no `identity`; "
            "a model that was handed over already loaded has none, as its weights may change"
        )
    return identity


def _attempts(
    task: str,
    candidates: Sequence[Any],
    reference: str | None,
    criteria: CriteriaSource | None = None,
    evidence: str | Sequence[str] | None = None,
) -> list[Attempt]:
    """What is given here overrides what a `Trajectory` brings."""
    if isinstance(candidates, str):
        raise ValueError("candidates must be a list; put a single candidate in brackets")
    candidates = list(candidates)
    has_several = isinstance(evidence, list | tuple) or getattr(evidence, "ndim", 0) > 0
    cells = without_nulls(evidence) if has_several else [without_nulls(evidence)] * len(candidates)
    if len(cells) != len(candidates):
        raise ValueError(f"evidence must be one text, or one for each of the {len(candidates)} candidates")

    overrides: dict[str, Any] = {"task": task}
    if reference is not None:
        overrides["reference"] = reference
    if criteria is not None:
        is_named = isinstance(criteria, os.PathLike) or (isinstance(criteria, str) and criteria[:1] not in "[{")
        overrides["criteria"] = load_criteria(criteria) if is_named else rubric_of(criteria)
    attempts = []
    for candidate, cell in zip(candidates, cells, strict=True):
        trajectory = candidate if isinstance(candidate, Trajectory) else Trajectory(task, candidate)
        if evidence is not None:
            overrides["evidence"] = evidence_of(cell)
        attempts.append(Attempt.of(replace(trajectory, **overrides)))
    return attempts
