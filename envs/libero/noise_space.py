"""DSRL's view of a task: the agent picks the noise, and a frozen flow policy turns it into actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import gymnasium as gym
import numpy as np
from PIL import Image

from .environment import AGENT_CAMERA, LiberoEnv, Observation

PIXELS = 64
DECIMETRES_PER_METRE = 10

Step = tuple[Observation, float, bool, bool, dict[str, Any]]


@dataclass(frozen=True)
class Scene:
    """What a policy may look at: `LiberoEnv`'s observation, and an upright uint8 frame from each of its cameras."""

    instruction: str
    state: np.ndarray
    objects: np.ndarray
    images: dict[str, np.ndarray]


class FlowPolicy(Protocol):
    horizon: int
    noise_dim: int
    cameras: tuple[str, ...]

    def act(self, scene: Scene, noise: np.ndarray) -> np.ndarray:
        """Turns noise [horizon, noise_dim] into actions [horizon, 7], with no randomness of its own."""
        ...


@runtime_checkable
class BatchPolicy(Protocol):
    """A flow policy may have this too, if it answers several scenes faster together."""

    def act_batch(self, scenes: Sequence[Scene], noises: np.ndarray) -> np.ndarray:
        """As `act`, with a first axis for the scenes."""
        ...


class NoiseSpace(gym.Wrapper):
    """One step queries `policy` once and executes the first `chunk` of its actions.

    With `steering="repeated"` the action is one noise vector, repeated over the policy's horizon. With
    `"independent"` it is a vector for each step of the horizon, end to end. An array [horizon, noise_dim] is used
    as it is. Noise is never clipped, so Gaussian noise gives the base policy. A query costs -1, and the one that
    succeeds 0. `info["env_steps"]` counts the episode's simulator steps so far.

    The agent sees the robot's state and either `pixels`, a 64 px agent view, or `objects`, the offsets from the
    gripper to the task's objects in decimetres, which needs no rendering.
    """

    def __init__(
        self,
        env: gym.Env,
        policy: FlowPolicy,
        *,
        chunk: int = 20,
        observe: Literal["pixels", "objects"] = "pixels",
        steering: Literal["repeated", "independent"] = "repeated",
    ) -> None:
        super().__init__(env)
        if not isinstance(env.unwrapped, LiberoEnv):
            raise ValueError(f"NoiseSpace wraps a LiberoEnv, not {type(env.unwrapped).__name__}")
        if not 1 <= chunk <= policy.horizon:
            raise ValueError(f"chunk must be from 1 to the policy's horizon of {policy.horizon}, not {chunk}")
        if observe not in ("pixels", "objects"):
            raise ValueError(f"observe must be 'pixels' or 'objects', not {observe!r}")
        if steering not in ("repeated", "independent"):
            raise ValueError(f"steering must be 'repeated' or 'independent', not {steering!r}")
        self.policy = policy
        self.chunk = chunk
        self.observe = observe
        self._task = env.unwrapped
        self._latest: Observation = {}
        self._env_steps = 0

        assert isinstance(env.observation_space, gym.spaces.Dict)
        views = {"pixels": gym.spaces.Box(0, 255, (PIXELS, PIXELS, 3), np.uint8), **env.observation_space.spaces}
        self.observation_space = gym.spaces.Dict({name: views[name] for name in (observe, "state")})
        vectors = policy.horizon if steering == "independent" else 1
        self.action_space = gym.spaces.Box(-1, 1, (vectors * policy.noise_dim,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        self._latest, info = self.env.reset(seed=seed, options=options)
        self._env_steps = 0
        return self._observe(), info

    def step(self, action: np.ndarray) -> Step:
        return self._execute(self.policy.act(*self._query(action)))

    def _query(self, action: np.ndarray) -> tuple[Scene, np.ndarray]:
        shape = (self.policy.horizon, self.policy.noise_dim)
        if np.shape(action) not in (shape, self.action_space.shape):
            raise ValueError(f"noise must have shape {self.action_space.shape} or {shape}, not {np.shape(action)}")
        images = {name: self._task.camera(name) for name in self.policy.cameras}
        scene = Scene(self._task.instruction, self._latest["state"], self._latest["objects"], images)
        return scene, np.broadcast_to(np.reshape(action, (-1, shape[1])), shape).astype(np.float32, order="C")

    def _execute(self, actions: np.ndarray) -> Step:
        for robot_action in actions[: self.chunk]:
            self._latest, _, terminated, truncated, info = self.env.step(robot_action)
            self._env_steps += 1
            if terminated or truncated:
                break
        reward = 0.0 if info["is_success"] else -1.0
        return self._observe(), reward, terminated, truncated, {**info, "env_steps": self._env_steps}

    def _observe(self) -> Observation:
        state = self._latest["state"]
        if self.observe == "pixels":
            frame = Image.fromarray(self._task.camera(AGENT_CAMERA))
            return {"pixels": np.array(frame.resize((PIXELS, PIXELS), Image.Resampling.BILINEAR)), "state": state}
        offsets = self._latest["objects"].reshape(-1, 3) - state[:3]
        return {"objects": offsets.ravel() * DECIMETRES_PER_METRE, "state": state}


def step_together(envs: Sequence[NoiseSpace], noises: Sequence[np.ndarray]) -> list[Step]:
    """One step of each of `envs`, which share a policy, with one query of it."""
    scenes, whole_noises = zip(*(env._query(noise) for env, noise in zip(envs, noises, strict=True)), strict=True)
    policy = envs[0].policy
    if isinstance(policy, BatchPolicy):
        actions = list(policy.act_batch(scenes, np.stack(whole_noises)))
    else:
        actions = [policy.act(scene, noise) for scene, noise in zip(scenes, whole_noises, strict=True)]
    return [env._execute(chunk) for env, chunk in zip(envs, actions, strict=True)]
