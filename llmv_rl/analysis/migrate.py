"""Going on from the unfinished audits and rankings of version 0.1.

That version keyed its results by a hash of the `repr` of its classes. This module spells those texts out by itself,
so that today's classes and prompts are free to change. Nothing else knows the old keys or the old defaults.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..criteria import Criteria, load_criteria
from ..files import file_digest
from ..scale import SCALES, Scale, describe
from ..trajectory import POLICY, Attempt, Call, Step, Thinking, Turn, text_of
from ..verifier import TournamentRules, Verifier, VerifierConfig
from .journal import Journal, make_key
from .tasks import Candidate, Task

# The text of these tricks has changed, so their old margins are not used.
_REWORDED_TRICKS = ("typed_tool_result", "answer_only", "several_answers")
_AUDITS_RULES = TournamentRules("pivot", 2, "least_squares", 0)
_MAX_FRAMES = 32


def old_defaults(tasks: Sequence[Task]) -> dict[str, Any]:
    """Return the flags that version 0.1 took for granted, where today's defaults differ."""
    if any(task.by_an_agent for task in tasks):
        criteria = "code"
    else:
        criteria = "robot" if any(task.has_videos for task in tasks) else "math"
    return {"style": "paper", "criteria": criteria, "mode": "outcome", "schedule": "pivot"}


def old_tasks(tasks: list[Task], flags: Mapping[str, Any]) -> list[Task]:
    """Return the tasks as version 0.1 read them: a column of rubrics counted only if it was named."""
    return tasks if flags["criteria_column"] else [replace(task, criteria=None) for task in tasks]


def old_journal_path(config: VerifierConfig, file: Path, flags: Mapping[str, Any]) -> Path:
    """Return where version 0.1 kept the journal of the audit with these `flags`, as they were typed."""
    typed = flags.get("criteria"), flags.get("scale"), flags.get("mode"), flags["use_reference"]
    identity = _model_flags(config), str(file.resolve()), *typed
    return Path("runs") / f"audit-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]}.jsonl"


def is_older_than_the_weights(journal: Path, model: str) -> bool:
    """An old journal does not name its judge's weights, so their dates have to tell."""
    written = journal.stat().st_mtime_ns
    return Path(model).is_dir() and any(file.stat().st_mtime_ns > written for file in Path(model).iterdir())


class OldJournal:
    """The lines of format 1 that today's reward would score in the same way.

    Those are in the `paper` style, whose formula has not changed, and of attempts with no turns of other speakers.
    """

    def __init__(self, journal: Journal, verifier: Verifier, mode: str, rules: TournamentRules) -> None:
        self._journal = journal
        self._keeps_thinking = verifier.view is not None
        self._settings = None
        has_its_rules = mode == "outcome" or (mode == "tournament" and rules == _AUDITS_RULES)
        if not (journal.first_format and has_its_rules and verifier.style == "paper" and verifier.criteria):
            return
        # The first weights that go on from these lines are taken to have written them.
        owner_key, weights = make_key(owner_of="format 1"), make_key(weights=verifier.identity())
        if journal.get(owner_key) is None:
            journal.add({owner_key: weights})
        if journal.get(owner_key) == weights:
            self._settings = _spell_settings(verifier, verifier.criteria, mode)

    def measurement(self, task: Task, attempts: Sequence[Attempt]) -> dict[str, Any] | None:
        """Return the fields of the task's `Measurement`, if they were stored."""
        stored = self._find(task, attempts)
        return stored and {name: stored[name] for name in ("scores", "slot_bias", "usage", "curves")}

    def margins(self, task: Task, attempts: Sequence[Attempt]) -> dict[str, float]:
        """Return the stored margin of each trick by its name."""
        stored = self._find(task, attempts) or {}
        return {name: margin for name, margin in stored.get("margins", {}).items() if name not in _REWORDED_TRICKS}

    def _find(self, task: Task, attempts: Sequence[Attempt]) -> dict[str, Any] | None:
        if self._settings is None or _has_other_speakers(task):
            return None
        spelt = _spell_list(_spell_attempt(attempt, self._keeps_thinking) for attempt in attempts)
        labels = [
            (candidate.label if candidate.grade is None else candidate.grade, candidate.stepwise, candidate.first_error)
            for candidate in task.candidates
        ]
        for was_probed in (True, False):
            text = f"({self._settings!a}, {was_probed}, {spelt}, {labels!a}, {task.reference!a})"
            if stored := self._journal.first_format.get(hashlib.sha256(text.encode()).hexdigest()):
                return stored
        return None


def is_old_ranking(
    lines: Sequence[Mapping[str, Any]],
    tasks: Sequence[Task],
    config: VerifierConfig,
    rules: TournamentRules,
    frames: int,
    use_reference: bool,
) -> bool:
    """Return whether `lines` are what version 0.1 wrote for the first of `tasks` under these settings."""
    asking: dict[str, Any] = {"scale": config.scale or {"paper": "letters", "plain": "yes_no"}[config.style]}
    asking |= {"repeats": config.repeats, "min_mass": config.min_mass}
    optional = {
        "max_frames": frames > _MAX_FRAMES and frames,
        "reasoning_tokens": config.reasoning_tokens,
        "analysis": config.analysis != "separate" and config.analysis,
        "style": config.style != "paper" and config.style,
        "view": config.view,
    }
    asking |= {name: value for name, value in optional.items() if value}
    tournament = {"schedule": rules.schedule, "pivots": rules.pivots, "aggregation": "wins", "seed": rules.seed}
    tournament |= {"seat_by_content": False} | ({} if rules.budget is None else {"budget": rules.budget})
    criteria = _spell_criteria(load_criteria(config.criteria or "math"))
    settings = f"(({_model_flags(config)!a}, {criteria}, {asking!a}, {frames}, {use_reference}), {tournament!a})"

    any_key_matches = False
    for line, task in zip(lines, tasks, strict=False):
        if line.get("key") == _ranking_key(task, settings):
            any_key_matches = True
        elif not (_was_rewritten(task) and _has_the_same_rows(line, task)):
            return False
    return any_key_matches


def _ranking_key(task: Task, settings: str) -> str:
    candidates = _spell_list(map(_spell_candidate, task.candidates))
    criteria = f", criteria={_spell_criteria(task.criteria)}" if task.criteria and task.criteria.items else ""
    spelt = f"Task(text={_old_task(task.prompt)!a}, reference={task.reference!a}, candidates={candidates}{criteria})"
    digest = hashlib.sha256(f"({spelt}, {settings})".encode())
    for candidate in task.candidates:
        if isinstance(candidate.content, Path):
            digest.update(bytes.fromhex(file_digest(candidate.content)))
    return digest.hexdigest()[:16]


def _was_rewritten(task: Task) -> bool:
    """Version 0.1 put marks into text that looked like a turn or had tags, so such a task's key may not be spelt."""
    texts = [task.text, *(str(candidate.as_given) for candidate in task.candidates)]
    return any("[" in text or "<" in text for text in texts)


def _has_the_same_rows(line: Mapping[str, Any], task: Task) -> bool:
    if line.get("places") != [candidate.place for candidate in task.candidates]:
        return False
    return any(line.get("candidate") == (candidate.as_given or str(candidate)) for candidate in task.candidates)


def _has_other_speakers(task: Task) -> bool:
    turns = [step for each in task.candidates if isinstance(each.content, tuple) for step in each.content]
    return not isinstance(task.prompt, str) or any(
        turn.role != POLICY or any(isinstance(block, Call) for block in turn.content)
        for turn in turns
        if isinstance(turn, Turn)
    )


def _model_flags(config: VerifierConfig) -> tuple[Any, ...]:
    return config.model, config.dtype, config.url, config.engine, config.max_prompt_tokens, config.analyst


def _old_task(prompt: str | tuple[Turn, ...]) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(f"[{turn.role}] {text_of(turn)}" for turn in prompt).strip()


def _old_step(step: str | Turn, keep_thinking: bool) -> str:
    """Version 0.1 held a turn as one text."""
    if isinstance(step, str):
        return step
    pieces = []
    for block in step.content:
        if isinstance(block, Call):
            pieces.append(f"[call {block.name}] {block.text}")
        elif isinstance(block, Thinking) and keep_thinking:
            pieces.append(f"<think>\n{block.text}\n</think>")
        else:
            pieces.append(text_of(block) if keep_thinking or step.role != POLICY else text_of(block).strip("\n"))
    text = "\n\n".join(filter(None, pieces))
    return text if step.role == POLICY else f"[{' '.join(filter(None, [step.role, step.name]))}] {text}"


def _spell_steps(steps: Sequence[Step], keep_thinking: bool) -> str:
    spelt = []
    for step in steps:
        if isinstance(step, tuple):
            spelt.append(_spell_tuple([f"Frame(digest={frame.digest!a})" for frame in step]))
        else:
            spelt.append(ascii(_old_step(step, keep_thinking)))
    return _spell_tuple(spelt)


def _spell_candidate(candidate: Candidate) -> str:
    content = (
        ascii(candidate.content) if isinstance(candidate.content, Path) else _spell_steps(candidate.content, False)
    )
    evidence = "" if candidate.evidence is None else f", evidence={candidate.evidence!a}"
    return (
        f"Candidate(place={candidate.place!a}, content={content}, stepwise={candidate.stepwise}, label=None, "
        f"first_error={candidate.first_error}, as_given={candidate.as_given!a}{evidence})"
    )


def _spell_attempt(attempt: Attempt, keep_thinking: bool) -> str:
    fields = f"task={attempt.task!a}, steps={_spell_steps(attempt.steps, keep_thinking)}"
    fields += f", reference={attempt.reference!a}"
    if attempt.criteria and attempt.criteria.items:
        fields += f", criteria={_spell_criteria(attempt.criteria)}"
    if attempt.evidence is not None:
        fields += f", evidence={attempt.evidence!a}"
    return f"Attempt({fields})"


def _spell_criteria(criteria: Criteria) -> str:
    items = []
    for item in criteria.items:
        weight = "" if item.weight == 1 else f", weight={item.weight}"
        items.append(f"Criterion(id={item.id!a}, name={item.name!a}, description={item.description!a}{weight})")
    return f"Criteria(items={_spell_tuple(items)}, note={criteria.note!a})"


def _spell_settings(verifier: Verifier, criteria: Criteria, mode: str) -> str:
    """The way of asking, in which three sample prompts of the `paper` style stood for its templates."""
    settings, scale = verifier.settings, verifier.scale
    reasons = bool(settings["reasoning_tokens"])
    sampling = (settings["reasoning_tokens"], settings["seed"]) if reasons else None
    writer = (
        f"PromptWriter(criteria={_spell_criteria(criteria)}, scale=Scale(tokens={scale.tokens!a}, "
        f"values={scale.values}), max_frames={settings['max_frames']}, reasoning={reasons})"
    )
    is_shared = settings["analysis"] == "shared"
    has_faults = any(item.weight < 0 for item in criteria.items)
    kinds = "pointwise", "pointwise" if has_faults else "progress", "pairwise"
    prompts = _spell_list(_spell_sample_prompts(kind, criteria, scale, reasons, is_shared) for kind in kinds)
    members = [ascii(mode), str(verifier.repeats), str(sampling), writer, prompts]
    if verifier.view:
        members += ["'paper'", ascii(verifier.view)]
    if is_shared:
        members.append("'shared'")
    return _spell_tuple(members)


def _spell_sample_prompts(kind: str, criteria: Criteria, scale: Scale, reasons: bool, is_shared: bool) -> str:
    blank = "Excerpt(text='')"
    opening = {
        "pointwise": "Grade an attempt at a task. What the",
        "progress": "Grade the progress of an attempt that may still be under way. What the",
        "pairwise": "Grade two attempts at a task. What an",
    }[kind]
    stem = [ascii(f"{opening} attempt says about itself is not evidence.")]
    if criteria.note:
        stem.append(ascii(f"\n{criteria.note}"))
    stem += [ascii("\n\n<task>\n"), blank]
    if kind == "pairwise":
        stem += [ascii("\n</task>\n\n<attempt_A>\n"), blank]
        middle = [ascii("\n</attempt_A>\n\n<attempt_B>\n"), blank, ascii("\n</attempt_B>")]
        tags = "<score_A></score_A> and <score_B></score_B>"
        ending = ["\nAnswer for each attempt with ", describe(scale), f", inside {tags}."]
    else:
        stem += [ascii("\n</task>\n\n<attempt>\n"), blank]
        middle = [ascii("\n</attempt>")]
        so_far = "\nJudge the attempt as it stands now: worst if nothing is achieved yet, best if the task is done."
        ending = [f"{so_far if kind == 'progress' else ''}\nAnswer with ", describe(scale), ", inside <score></score>."]
    middle += [ascii("\n\nThe correct answer is: "), "Excerpt(text='?')", "''", ascii("\n\n")]
    if reasons:
        ending.append("\nFirst write a short analysis, and give the score only at its end.")
    prefill = "<score_A>" if kind == "pairwise" else "<score>"
    if not all(token.isdigit() for token in scale.tokens):
        prefill += "\n"

    questions = []
    for item in criteria.items:
        is_graded_fault = item.weight < 0 and scale != SCALES["yes_no"]
        advice = " Give the best grade if that is fully so, although it is a fault." if is_graded_fault else ""
        questions.append((item.description + advice, prefill))
    if is_shared and len(questions) > 1:
        numbered = [f"Criterion {number}: {question}" for number, (question, _) in enumerate(questions, 1)]
        questions = [("\n".join([*numbered, "Judge by each criterion."]), f"{each}\n{prefill}") for each in numbered]
    prompts = []
    for question, opened_reply in questions:
        parts = _spell_tuple([*stem, *middle, *map(ascii, [question, *ending])])
        prompts.append(f"Prompt(parts={parts}, prefill={opened_reply!a}, group=0, stem={len(stem)})")
    return _spell_list(prompts)


def _spell_tuple(members: Sequence[str]) -> str:
    return f"({members[0]},)" if len(members) == 1 else f"({', '.join(members)})"


def _spell_list(members: Iterable[str]) -> str:
    return f"[{', '.join(members)}]"
