"""The episodes of a Stable-Baselines3 `VecEnv`: fetches their frames, queues them for scoring, and saves them."""

import logging
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from ..errors import needs_extra
from ..files import JsonlLog
from ..rewards.episodes import Recording
from ..rewards.shaping import sample_steps
from ..trajectory import as_step
from .gym_wrapper import FRAME_INDEX, SUCCESS_KEYS, FrameLog, Info, RecordFrames, Success, read_success

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Score = TypeVar("Score")


class RecordedFrames:
    """The frames of environments that are each wrapped in `RecordFrames`."""

    def __init__(self, venv: VecEnv) -> None:
        self._venv = venv

    def sample_frames(self, count: int, success: Success) -> None:
        # A function may not survive the journey to another process.
        self._venv.env_method("sample_frames", count, success if isinstance(success, str) else None)

    def restart(self) -> None:
        """Refuses frames that cannot be read, before any work is done."""
        as_step(self._venv.env_method("present_frame", indices=0)[0])

    def latest_indices(self, dones: np.ndarray, infos: Sequence[Info], verdicts: Sequence[bool | None]) -> list[int]:
        """For each environment, the index of the latest frame that was kept."""
        if not all(FRAME_INDEX in info for info in infos):
            raise ValueError("a step came without its frame: a wrapper around RecordFrames must pass `info` on")
        return [info[FRAME_INDEX] for info in infos]

    def take(self, env_index: int, indices: list[int]) -> list[Any]:
        return self._venv.env_method("frames_at", indices, indices=env_index)[0]


class BatchedFrames:
    """The frames of a `VecEnv` that draws only through `get_images`. It has the methods of `RecordedFrames`."""

    def __init__(self, venv: VecEnv) -> None:
        self._venv = venv
        self._logs = [FrameLog() for _ in range(venv.num_envs)]
        self._previous: list[Any] = []
        self._has_succeeded = [False] * venv.num_envs

    def sample_frames(self, count: int, success: Success) -> None:
        for log in self._logs:
            log.sampled = count

    def restart(self) -> None:
        self._previous = self._draw()
        as_step(self._previous[0])
        for log in self._logs:
            log.end_episode()

    def latest_indices(self, dones: np.ndarray, infos: Sequence[Info], verdicts: Sequence[bool | None]) -> list[int]:
        images = self._draw()
        for env_index, log in enumerate(self._logs):
            done = bool(dones[env_index])
            # An environment that is done has been reset already, so the frame before stands for its last.
            image = self._previous[env_index] if done else images[env_index]
            is_first_success = bool(verdicts[env_index]) and not self._has_succeeded[env_index]
            self._has_succeeded[env_index] = not done and (self._has_succeeded[env_index] or is_first_success)
            log.add(image.copy, is_needed=done or is_first_success)
            if done:
                log.end_episode()
        self._previous = images
        return [log.latest_index for log in self._logs]

    def take(self, env_index: int, indices: list[int]) -> list[Any]:
        return self._logs[env_index].take(indices)

    def _draw(self) -> list[np.ndarray]:
        advice = "the verifier needs frames: give the environments render_mode='rgb_array', or the VecEnv get_images()"
        try:
            images = self._venv.get_images()
        except NotImplementedError:
            raise ValueError(advice) from None
        if any(image is None for image in images):
            raise ValueError(advice)
        return [np.array(image.cpu() if hasattr(image, "cpu") else image) for image in images]  # type: ignore[union-attr]


def frames_of(venv: VecEnv) -> RecordedFrames | BatchedFrames:
    """Finds the way to a `VecEnv`'s frames. Environments in this process are wrapped in `RecordFrames` if need be."""
    try:
        recorded = list(venv.env_is_wrapped(RecordFrames))
    except NotImplementedError:
        recorded = [False]
    if all(recorded):
        return RecordedFrames(venv)
    inner = venv
    while isinstance(inner, VecEnvWrapper) and type(inner).get_images is VecEnvWrapper.get_images:
        inner = inner.venv
    if isinstance(inner, DummyVecEnv) and type(inner).get_images is DummyVecEnv.get_images:
        inner.envs = [env if wrapped else RecordFrames(env) for env, wrapped in zip(inner.envs, recorded, strict=True)]
        return RecordedFrames(venv)
    return BatchedFrames(venv)


@dataclass
class RunningEpisode:
    env_index: int
    recording: Recording = field(default_factory=Recording)
    last_info: Info = field(default_factory=dict)
    # The steps whose frames can still be fetched, each with its frame's index.
    frame_indices: dict[int, int] = field(default_factory=dict)
    # The steps before this one have been paid, by an earlier rollout of an on-policy agent.
    first_unpaid: int = 0


class EpisodeTracker:
    """Builds a `Recording` of each environment's episode, step by step."""

    def __init__(self, venv: VecEnv) -> None:
        self.venv = venv
        self.frames = frames_of(venv)
        self.running: list[RunningEpisode] = []
        self.last_length = 0
        # Where the agent stood after the last step that was followed: its observation, and its buffer's step count.
        self.last_observation: object = None
        self.buffer_steps = 0
        self._latest_indices = [-1] * venv.num_envs
        self._has_ended_an_episode = False

    def restart(self) -> None:
        """Abandons the running episodes."""
        self.running = [RunningEpisode(env_index) for env_index in range(self.venv.num_envs)]
        self.frames.restart()

    def step(
        self, rewards: np.ndarray, dones: np.ndarray, infos: Sequence[Info], success: Success
    ) -> list[RunningEpisode]:
        """Takes in one step of every environment, and gives the episodes that it ended."""
        verdicts = [read_success(success, info) for info in infos]
        latest_indices = self.frames.latest_indices(dones, infos, verdicts)
        ended = []
        for env_index, episode in enumerate(self.running):
            recording = episode.recording
            if latest_indices[env_index] != self._latest_indices[env_index]:
                episode.frame_indices[len(recording)] = latest_indices[env_index]
            recording.verdicts.append(verdicts[env_index])
            recording.env_return += float(rewards[env_index])
            episode.last_info = infos[env_index]
            if dones[env_index]:
                recording.terminated = not episode.last_info.get("TimeLimit.truncated", False)
                ended.append(episode)
        self._latest_indices = latest_indices
        for episode in ended:
            self.running[episode.env_index] = RunningEpisode(episode.env_index)
            self.last_length = len(episode.recording)
        if ended and not self._has_ended_an_episode:
            self._has_ended_an_episode = True
            _report_missing_verdict(ended[0], success)
        return ended

    def sampled_steps(self, episode: RunningEpisode, count: int, is_over: bool) -> list[int]:
        """Those of `count` evenly spaced steps that are new. One that is not over is taken to last like the last."""
        length = len(episode.recording)
        expected_length = length if is_over else max(length, self.last_length)
        wanted = [step for step in sample_steps(expected_length, count) if episode.first_unpaid <= step < length]
        return nearest_steps(wanted, [step for step in episode.frame_indices if step >= episode.first_unpaid])

    def fetch_frames(self, episode: RunningEpisode, steps: list[int]) -> None:
        """Puts these steps' frames in the recording. Call it on the environment's thread, which owns the renderer."""
        frames = self.frames.take(episode.env_index, [episode.frame_indices[step] for step in steps])
        for step, frame in zip(steps, frames, strict=True):
            if frame is not None:
                episode.recording.frames[step] = frame


def nearest_steps(wanted: Iterable[int], available: Sequence[int]) -> list[int]:
    """The available steps that are nearest to the wanted ones, in order."""
    if not available:
        return []
    return sorted({available[int(np.abs(np.subtract(available, step)).argmin())] for step in wanted})


def _report_missing_verdict(episode: RunningEpisode, success: Success) -> None:
    if episode.recording.success is None:
        logger.warning(
            "The environment's `info` has no verdict under %s. Until it gives one, the judge is the only signal: it "
            "stays on, and nothing checks it. If success can be told from `info`, pass success=.",
            " or ".join(map(repr, SUCCESS_KEYS)),
        )
    elif isinstance(success, str) and success not in episode.last_info:
        logger.warning("The first episode ended with no %r in its `info`. A step without it is a failure.", success)


class ScoringQueue(Generic[Item, Score]):
    """Scores items in order on one thread, which takes all that are waiting as one batch.

    Results, and whatever the scorer raises, reach the caller through `collect`, so that only the caller's thread
    writes rewards. With `limit=0` there is no thread and `collect` scores.
    """

    def __init__(self, score: Callable[[list[Item]], Sequence[Score]], limit: int) -> None:
        self._score = score
        self._limit = limit
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="llmv-scorer") if limit else None
        self._waiting: deque[Item] = deque()
        self._jobs: deque[Future[list[tuple[Item, Score]]]] = deque()
        self.items: list[Item] = []  # submitted and not yet collected

    def submit(self, items: Sequence[Item]) -> None:
        self.items += items
        self._waiting.extend(items)
        if items and self._executor:
            self._jobs.append(self._executor.submit(self._score_waiting))

    def collect(self, everything: bool = False) -> Iterator[tuple[Item, Score]]:
        """Yields the items that are done, waiting until at most `limit` items are left. A failure empties it."""
        allowed = 0 if everything else self._limit
        try:
            while len(self.items) > allowed or (self._jobs and self._jobs[0].done()):
                batch = self._jobs[0].result() if self._executor else self._score_waiting()
                if self._executor:
                    self._jobs.popleft()
                del self.items[: len(batch)]
                yield from batch
        except BaseException:
            wait([job for job in self._jobs if not job.cancel()])
            self._jobs.clear()
            self._waiting.clear()
            self.items.clear()
            raise

    def _score_waiting(self) -> list[tuple[Item, Score]]:
        batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
        return list(zip(batch, self._score(batch), strict=True)) if batch else []


def save_episode(folder: Path, recording: Recording, group: int | None = None, name: str | None = None) -> None:
    """Adds an episode to `folder/rollouts.jsonl`, with its frames as an animated PNG and its cameras side by side.

    `llmv audit` compares the episodes of one task, or those of one `group`. An episode replaces one of the same `name`.
    """
    with needs_extra("vision"):
        from PIL import Image

    pictures = [Image.fromarray(_side_by_side(recording.frames[step])) for step in sorted(recording.frames)]
    if not pictures:
        return
    video = f"rollouts/{name or uuid.uuid4().hex[:12]}.png"
    is_listed = (folder / video).exists()
    (folder / "rollouts").mkdir(parents=True, exist_ok=True)
    pictures[0].save(folder / video, save_all=True, append_images=pictures[1:], duration=500)

    row: dict[str, Any] = {"task": recording.task, "video": video, "label": recording.success}
    if group is not None:
        row["group"] = group
    index = JsonlLog(folder / "rollouts.jsonl")
    if is_listed:
        index.rewrite([*(old for _, old in index.numbered() if old and old["video"] != video), row])
    else:
        index.append([row])


def _side_by_side(step: Any) -> np.ndarray:
    cameras = [frame.pixels for frame in as_step(step)]  # type: ignore[union-attr]
    height = max(len(pixels) for pixels in cameras)
    return np.hstack([np.pad(pixels, ((0, height - len(pixels)), (0, 0), (0, 0))) for pixels in cameras])
