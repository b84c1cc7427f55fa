"""An environment that paints its true progress on its frames, and a backend that reads it off."""

import gymnasium as gym
import numpy as np

from llmv_rl import RewardModel, Verifier
from llmv_rl.backends.base import Reading

TASK = "Brighten the picture."


class Painted(gym.Env):
    """Episodes of random length, outcome, reward and progress. `history` has every step it took."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, longest=12, dictionary=False, discrete=False):
        box = gym.spaces.Box(0, 1e6, (1,), np.float32)
        self.observation_space = gym.spaces.Dict({"step": box}) if dictionary else box
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (1,), np.float32)
        self.longest, self.dictionary = longest, dictionary
        self.canvas = np.zeros((8, 8, 3), np.uint8)
        self.history = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length, self.step_number = self.np_random.integers(1, self.longest + 1), 0
        return self._observe(), {}

    def step(self, action):
        self.step_number += 1
        self.canvas[:] = self.np_random.integers(256)
        reward = float(self.np_random.integers(-3, 4))
        ending = self.np_random.choice(["success", "failure", "time-out"]) if self.step_number == self.length else None
        step = {"number": self.step_number, "reward": reward, "progress": self.canvas[0, 0, 0] / 255, "ending": ending}
        self.history.append(step)
        info = {"is_success": ending == "success"}
        return self._observe(), reward, ending in ("success", "failure"), ending == "time-out", info

    def render(self):
        return self.canvas  # the same array every time, as some renderers give

    def _observe(self):
        observation = np.array([len(self.history)], np.float32)
        return {"step": observation} if self.dictionary else observation


class Brightness:
    """Progress is the last frame's brightness. `before_read` runs first, to inject a fault."""

    def __init__(self, before_read=lambda prompts: None):
        self.before_read = before_read

    def read(self, prompts, scale):
        self.before_read(prompts)
        levels = [prompt.frames[-1].pixels.mean() / 255 for prompt in prompts]
        return [Reading([1 - level, *[0] * (len(scale) - 2), level], mass=1.0) for level in levels]

    def __reduce__(self):
        raise AssertionError("the verifier was pickled")


def brightness_verifier(before_read=lambda prompts: None):
    return Verifier(Brightness(before_read), criteria={"brightness": "How bright is it?"})


def brightness_rewards(before_read=lambda prompts: None, **settings):
    if not settings.get("successful_only"):
        settings = {"shaping": "additive", "successful_only": False, **settings}
    return RewardModel(brightness_verifier(before_read), mode="process", **settings)


class Scripted(gym.Env):
    """Plays the given episodes in turn, and then the last for ever, whatever the agent does. It counts its frames."""

    render_mode = "rgb_array"
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, *episodes):
        self.episodes, self.finished, self.drawn = episodes, 0, 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.steps = self.episodes[min(self.finished, len(self.episodes) - 1)], 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        _, reward, info = self.episode["steps"][self.steps]
        self.steps += 1
        done, terminates = self.steps == len(self.episode["steps"]), self.episode["terminates"]
        self.finished += done
        return np.zeros(1, np.float32), reward, done and terminates, done and not terminates, dict(info)

    def render(self):
        self.drawn += 1
        return np.full((8, 8, 3), round(255 * self.episode["steps"][max(self.steps - 1, 0)][0]), np.uint8)


def script(scores, rewards=0.0, infos=None, terminates=False):
    """An episode for `Scripted`: the judge's score, the reward and the info of each step."""
    rewards = np.broadcast_to(rewards, len(scores)).tolist()
    infos = [{"is_success": False}] * len(scores) if infos is None else infos
    return {"steps": list(zip(scores, rewards, infos, strict=True)), "terminates": terminates}


def success(scores, step_reward=0.0):
    """An episode whose last step succeeds, ends it, and pays 1 more than the others."""
    last = np.eye(len(scores))[-1]
    return script(scores, step_reward + last, [{"is_success": bool(flag)} for flag in last], terminates=True)
