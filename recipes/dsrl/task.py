"""What the agent trains in: the LIBERO task, the frozen base policy, and the verifier's reward."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium as gym

from llmv_envs.libero import FlowPolicy, LiberoEnv, NoiseSpace
from llmv_envs.libero.lerobot_policy import LerobotPolicy
from llmv_envs.libero.simulated_verifier import Gauge
from llmv_envs.libero.stand_in import Cloning, load_stand_in
from llmv_envs.simulated_verifier import SimulatedBackend
from llmv_rl import Verifier
from llmv_rl.rewards.episodes import EpisodeRewards
from llmv_rl.verifier import STYLES

from ..runs.console import say
from .settings import GAUGES, STAND_IN, Settings


def open_simulator(settings: Settings) -> LiberoEnv:
    return LiberoEnv(
        settings.suite,
        settings.task,
        assets=settings.assets,
        max_steps=settings.episode_steps,
        card=settings.gpu_index,
        linear_textures=settings.linear_textures,
    )


def build_task(settings: Settings) -> LiberoEnv:
    """Opens the run's main simulator, and checks that it can do what the run needs."""
    libero = open_simulator(settings)
    if settings.eval_episodes > len(libero.initial_states):
        raise ValueError(f"--eval-episodes must be at most {len(libero.initial_states)}, the task's initial states")
    libero.reset(seed=0)
    libero.render()  # A GL driver that does not work shows itself now.
    return libero


def build_policy(settings: Settings, libero: LiberoEnv) -> FlowPolicy:
    if settings.policy != STAND_IN:
        return LerobotPolicy(settings.policy, settings.device)
    say("The base policy is a small stand-in for pi-zero, cloned from scripted demonstrations on first use.")
    cloning = Cloning(
        demonstrations=settings.stand_in_demonstrations,
        updates=settings.stand_in_updates,
        shortfall=settings.stand_in_shortfall,
        spread=settings.stand_in_spread,
        too_high=settings.stand_in_too_high,
    )
    return load_stand_in(libero, cloning)


def noise_space(settings: Settings, env: gym.Env, policy: FlowPolicy) -> NoiseSpace:
    return NoiseSpace(env, policy, chunk=settings.chunk, observe=settings.observe, steering=settings.steering)


def verifiers_view(settings: Settings, libero: LiberoEnv) -> Callable[[], Callable[[], Any]]:
    """A function that captures the present moment, as a function that gives the verifier's frame of it later."""
    if settings.has_model:
        return libero.deferred_render
    gauge = Gauge(libero, GAUGES[settings.verifier.model], settings.simulated_time_bias)
    return lambda: gauge().copy


def build_rewards(settings: Settings, libero: LiberoEnv) -> EpisodeRewards | None:
    """The dense reward: from a vision model, the simulated verifier or a placebo. The sparse baseline has none."""
    if settings.weight == 0:
        return None
    return EpisodeRewards.with_defaults(
        _load_verifier(settings, libero) if settings.has_model else _simulate_verifier(settings),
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
