"""A LIBERO task as a Gymnasium environment that draws a frame only when asked for one."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from .installation import MESH_FIX, SetupError, find_assets, first_line, import_libero, package_folder, use_assets

if TYPE_CHECKING:
    from .cameras import Cameras, Snapshot

AGENT_CAMERA = "agentview"
WRIST_CAMERA = "robot0_eye_in_hand"
# Objects start a little above the table, and LIBERO's own evaluation waits like this for them to land.
SETTLING_STEPS = 10
HOLD_STILL = np.array([0, 0, 0, 0, 0, 0, -1.0])
PLACEMENT_TRIES = 100
ROBOT_SENSORS = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")

Observation = dict[str, np.ndarray]


@dataclass
class Episode:
    """Where the episode under way stands."""

    first: Observation
    latest: Observation
    steps: int = 0
    success: bool = False


def find_task(suite: str, task: int) -> Any:
    """LIBERO's record of a task: its instruction and file names."""
    import_libero()
    from libero.libero.benchmark import task_maps

    if suite not in task_maps:
        raise SetupError(f"unknown LIBERO suite {suite!r}: choose from {', '.join(task_maps)}")
    tasks = list(task_maps[suite].values())
    if not 0 <= task < len(tasks):
        raise SetupError(f"{suite} has no task {task}: choose from 0 to {len(tasks) - 1}")
    return tasks[task]


class LiberoEnv(gym.Env):
    """One LIBERO task. Success pays 1 and terminates; `max_steps` truncates.

    An action is the gripper's translation (3), rotation (3) and closing (1), each in [-1, 1]. An observation has
    `state`, the gripper's position, axis-angle and two finger positions, and `objects`, the positions of the
    objects that the task names. `reset` places the objects at random, or with `options={"initial_state": i}` as in
    LIBERO's i-th evaluation state.

    `card` is the GPU that draws, as CUDA numbers them. `linear_textures` draws textures as MuJoCo did before 3.3.3,
    which is how pi-zero saw them in training; without it, some scenes are darker.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(
        self,
        suite: str = "libero_90",
        task: int = 58,
        *,
        assets: str | Path | None = None,
        max_steps: int = 400,
        image_size: int = 256,
        render_mode: str | None = "rgb_array",
        card: int = 0,
        linear_textures: bool = False,
    ) -> None:
        record = find_task(suite, task)
        self.suite = suite
        self.task = task
        self.instruction = str(record.language)
        self.max_steps = max_steps
        self.image_size = image_size
        self.render_mode = render_mode
        self.card = card
        self.linear_textures = linear_textures
        self.task_file = package_folder() / "bddl_files" / suite / record.bddl_file
        self.initial_states = _load_states(package_folder() / "init_files" / suite / record.init_states_file)
        self._libero = _build(self.task_file, find_assets(assets))
        self._cameras: Cameras | None = None
        self._frames: dict[str, np.ndarray] = {}
        self.episode = Episode({}, {})

        self.action_space = gym.spaces.Box(-1, 1, (7,), np.float32)
        sizes = {"state": 8, "objects": 3 * len(self._libero.obj_of_interest)}
        self.observation_space = gym.spaces.Dict(
            {name: gym.spaces.Box(-np.inf, np.inf, (size,), np.float32) for name, size in sizes.items()}
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        index = (options or {}).get("initial_state")
        if index is not None and not 0 <= index < len(self.initial_states):
            raise ValueError(f"initial_state must be from 0 to {len(self.initial_states) - 1}, not {index}")
        # A stored state leaves out where the fixtures stand, so its index fixes that too.
        self._place_objects(int(self.np_random.integers(2**32)) if index is None else index)
        if index is not None:
            self._libero.sim.set_state_from_flattened(self.initial_states[index])
            self._libero.sim.forward()
        for _ in range(SETTLING_STEPS):
            self._advance(HOLD_STILL)
        start = self._observe()
        self.episode = Episode(start, start)
        self._frames = {}
        return copy.deepcopy(start), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        action = np.asarray(action, np.float64)
        if action.shape != (7,) or not np.isfinite(action).all():
            raise ValueError(f"an action is 7 finite numbers, not {action}")
        success = self._advance(action)
        self.episode = Episode(self.episode.first, self._observe(), self.episode.steps + 1, success)
        self._frames = {}
        truncated = not success and self.episode.steps >= self.max_steps
        return copy.deepcopy(self.episode.latest), float(success), success, truncated, {"is_success": success}

    def camera(self, name: str) -> np.ndarray:
        """The upright view from a camera, drawn at most once a step."""
        if name not in self._frames:
            self._frames[name] = self._draw(name, self._snapshot())
        return self._frames[name]

    def render(self) -> Any:
        return self.camera(AGENT_CAMERA)

    def deferred_render(self) -> Callable[[], np.ndarray]:
        """A function that gives the present frame at any later time. Nothing is drawn unless it is called."""
        if AGENT_CAMERA in self._frames:
            return self._frames[AGENT_CAMERA].copy
        return functools.partial(self._draw, AGENT_CAMERA, self._snapshot())

    def close(self) -> None:
        if self._cameras is not None:
            self._cameras.close()
            self._cameras = None

    def _place_objects(self, seed: int) -> None:
        from robosuite.utils.errors import RandomizationError

        # A soft reset keeps the last gripper command, which would carry one episode into the next.
        gripper = self._libero.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)
        # LIBERO draws from NumPy's global generator, which belongs to the learner.
        learner_state = np.random.get_state()
        np.random.seed(seed)
        try:
            for tries_left in reversed(range(PLACEMENT_TRIES)):
                try:
                    self._libero.reset()
                    return
                except RandomizationError:
                    if not tries_left:
                        raise
        finally:
            np.random.set_state(learner_state)

    def _advance(self, action: np.ndarray) -> bool:
        from .physics import advance  # imports MuJoCo, which must wait until MUJOCO_GL is set

        return advance(self._libero, action)

    def _observe(self) -> Observation:
        from robosuite.utils.transform_utils import quat2axisangle

        position, quaternion, fingers = (self._libero._observables[name]._sensor({}) for name in ROBOT_SENSORS)
        state = [position, quat2axisangle(quaternion), fingers]
        objects = [
            self._libero.object_states_dict[name].get_geom_state()["pos"] for name in self._libero.obj_of_interest
        ]
        return {"state": np.concatenate(state, dtype=np.float32), "objects": np.concatenate(objects, dtype=np.float32)}

    def _snapshot(self) -> "Snapshot":
        from .cameras import take_snapshot

        return take_snapshot(self._libero.sim.model._model, self._libero.sim.data._data)

    def _draw(self, camera: str, snapshot: "Snapshot") -> np.ndarray:
        from .cameras import Cameras  # imports MuJoCo, which must wait until MUJOCO_GL is set

        if self._cameras is None:
            self._cameras = Cameras(self._libero.sim.model._model, self.image_size, self.card, self.linear_textures)
        return self._cameras.draw(camera, snapshot)


def _load_states(path: Path) -> np.ndarray:
    import torch

    return np.asarray(torch.load(path, weights_only=False))  # a pickled array that ships with LIBERO


def _build(task_file: Path, assets: Path) -> Any:
    from libero.libero.envs.env_wrapper import ControlEnv

    use_assets(assets)
    learner_state = np.random.get_state()
    try:
        # The wrapper is dropped: its reset() retries for ever and swallows Ctrl-C.
        return ControlEnv(
            str(task_file), use_camera_obs=False, has_offscreen_renderer=False, hard_reset=False, ignore_done=True
        ).env
    except (OSError, ValueError) as error:
        raise SetupError(f"LIBERO's meshes in {assets} are incomplete ({first_line(error)}): {MESH_FIX}") from error
    finally:
        np.random.set_state(learner_state)
