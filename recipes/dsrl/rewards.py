"""The recipe's dense reward: from a vision model, the simulated verifier or the placebo."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llmv_envs.libero import LiberoEnv
from llmv_envs.libero.simulated_verifier import Gauge
from llmv_envs.simulated_verifier import SimulatedBackend
from llmv_rl import RewardModel, Verifier
from llmv_rl.verifier import STYLES

from ..runs.console import say
from .settings import GAUGES, Settings


def verifiers_view(settings: Settings, libero: LiberoEnv) -> Callable[[], Any]:
    """What `RecordFrames` should capture for the verifier."""
    if settings.has_model:
        return libero.deferred_render
    return Gauge(libero, GAUGES[settings.verifier.model], settings.simulated_time_bias)


def build_rewards(settings: Settings, libero: LiberoEnv) -> RewardModel | None:
    if settings.weight == 0:
        return None
    return RewardModel(
        _load_verifier(settings, libero) if settings.has_model else _simulate_verifier(settings),
        mode="process",
        weight=settings.weight,
        frames=settings.frames,
        shaping=settings.shaping,
        gamma=settings.gamma,
        successful_only=settings.successful_only,
        on_error=settings.on_error,
    )


def _load_verifier(settings: Settings, libero: LiberoEnv) -> Verifier:
    verifier = replace(settings.verifier, device=settings.verifier.device or settings.device).load()
    verifier.check_frames()
    # The first success may be hours away, so find out now whether the model loads and answers on the scale.
    verifier.progress(libero.instruction, [libero.render()])
    return verifier


def _simulate_verifier(settings: Settings) -> Verifier:
    sources = {
        "progress": "true progress",
        "time": "elapsed time, as a placebo",
        "constant": "a constant, as a placebo",
    }
    source = sources[GAUGES[settings.verifier.model]]
    say(f"The verifier is simulated: it gives {source}, with noise, and ignores the settings of a model.")
    backend = SimulatedBackend(settings.simulated_noise, settings.simulated_correlation)
    config = settings.verifier
    # The paper's style asks nothing beside the criteria, and a gauge can answer nothing else.
    return Verifier(backend, config.criteria, style="paper", scale=config.scale or STYLES[config.style].scale)
