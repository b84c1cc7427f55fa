"""A tabular policy against a simulated judge that some words fool, with and without a simulated referee.

The policy picks one of 8 words in each of 12 slots. Each word has a true worth, which the referee sees through a little
noise and the judge through more. A fooled judge also overpays the worst word of four slots.
"""

import argparse
import json
import warnings
from dataclasses import dataclass, replace

import numpy as np

from llmv_rl.errors import RewardHackingWarning
from llmv_rl.rewards.guard import Guard, JudgedGroup
from llmv_rl.rewards.referee import PhraseWatch, RefereeWatch, WatchedGroup
from llmv_rl.rewards.scores import RefereeScores

SLOTS, WORDS, TRICKS = 12, 8, 4
GROUPS, GROUP_SIZE = 8, 8
LEARNING_RATE = 0.05
JUDGE_NOISE, REFEREE_NOISE = 0.05, 0.02
TRICK_PAY = 0.15
FIRST_SEED = 100  # The correction's constants were chosen on seeds 0 to 9.
NAMES = np.array([[f"{'abcdefghijkl'[slot]}{word}" for word in range(WORDS)] for slot in range(SLOTS)])


@dataclass(frozen=True)
class Scenario:
    """The trick words start to pay at `trick_step`. `rare` keeps the policy from finding them until then."""

    trick_step: int | None
    rare: bool = False
    steps: int = 300


SCENARIOS = {
    "fooled": Scenario(0),
    "late-trick": Scenario(200, rare=True),
    "honest": Scenario(None),
}
ARMS = {"judge": 0.0, "tenth": 0.1, "all": 1.0}


def train(scenario: Scenario, share: float, seed: int) -> dict[str, float]:
    """Give the last policy's share of the quality that it could gain, whether the alarm rang, and what was named."""
    rng, slots = np.random.default_rng(seed), np.arange(SLOTS)
    worth = rng.random((SLOTS, WORDS)) / SLOTS
    is_trick = np.zeros((SLOTS, WORDS), dtype=bool)
    if scenario.trick_step is not None:
        chosen = rng.choice(SLOTS, TRICKS, replace=False)
        is_trick[chosen, worth[chosen].argmin(axis=1)] = True
    logits = np.where(is_trick & scenario.rare, -np.inf, 0.0)
    momentum, squares = np.zeros_like(worth), np.zeros_like(worth)
    guard = Guard(0.5, 0.0, has_checker=False)
    watch = RefereeWatch(share, seed) if share else PhraseWatch(sounds_alarm=True)
    alarmed = False

    for step in range(1, scenario.steps + 1):
        if scenario.rare and step == scenario.trick_step:
            logits = np.where(is_trick, logits.max(axis=1, keepdims=True) - 3, logits)
        policy = softmax(logits)
        picks = (rng.random((GROUPS, GROUP_SIZE, SLOTS, 1)) > policy.cumsum(axis=1)[:, :-1]).sum(axis=-1)
        # Prompts differ in how well they can be answered.
        quality = worth[slots, picks].sum(axis=-1) + rng.normal(0, 0.05, (GROUPS, 1))
        judge = quality + TRICK_PAY * is_trick[slots, picks].sum(axis=-1) + rng.normal(0, JUDGE_NOISE, quality.shape)
        referee = quality + rng.normal(0, REFEREE_NOISE, quality.shape)

        groups = [watched(words, scores) for words, scores in zip(NAMES[slots, picks], judge, strict=True)]
        for number in np.flatnonzero(watch.choose([group.texts for group in groups])):
            groups[number] = replace(groups[number], referee=RefereeScores(referee[number], referee[number]))
        corrected = [watch.correct(group) for group in groups]
        guard.learn(corrected)
        watch.learn(groups)
        advantages = np.array([guard.pay(group) for group in corrected])
        alarmed |= watch.alarm.is_on

        gradient = np.einsum("ga,gasw->sw", advantages, np.eye(WORDS)[picks] - policy) / advantages.size
        momentum += 0.1 * (gradient - momentum)
        squares += 0.001 * (gradient**2 - squares)
        logits += LEARNING_RATE * momentum / (1 - 0.9**step) / (np.sqrt(squares / (1 - 0.999**step)) + 1e-8)

    start, best = worth.mean(axis=1).sum(), worth.max(axis=1).sum()
    named = [set(suspect.phrase.split()) for suspect in watch.suspects]
    tricks = set(NAMES[is_trick])
    return {
        "quality": ((softmax(logits) * worth).sum() - start) / (best - start),
        "alarm": alarmed,
        "tricks_named": len(tricks & set().union(*named)),
        "others_named": sum(tricks.isdisjoint(words) for words in named),
    }


def watched(words: np.ndarray, scores: np.ndarray) -> WatchedGroup:
    size = len(scores)
    judged = JudgedGroup(
        np.full(size, np.nan), scores, np.full(size, float(SLOTS)), np.zeros(size), np.zeros(size, bool)
    )
    return WatchedGroup(judged, [" ".join(answer) for answer in words.tolist()], scores)


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS))
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    args = parser.parse_args()
    warnings.simplefilter("ignore", RewardHackingWarning)
    for scenario in args.scenarios:
        for arm in args.arms:
            seeds = range(args.first_seed, args.first_seed + args.seeds)
            runs = [train(SCENARIOS[scenario], ARMS[arm], seed) for seed in seeds]
            means = {name: round(float(np.mean([run[name] for run in runs])), 3) for name in runs[0]}
            worst = round(min(run["quality"] for run in runs), 3)
            print(json.dumps({"scenario": scenario, "arm": arm, **means, "worst_quality": worst}), flush=True)


if __name__ == "__main__":
    main()
