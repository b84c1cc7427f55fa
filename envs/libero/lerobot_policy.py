"""pi-zero, pi0.5 or SmolVLA, through lerobot, as a frozen flow policy."""

import contextlib
import importlib.util
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .environment import AGENT_CAMERA, WRIST_CAMERA
from .installation import SetupError, first_line
from .noise_space import Scene

# The names that lerobot's LIBERO data gives the two cameras.
IMAGE_KEYS = {AGENT_CAMERA: "observation.images.image", WRIST_CAMERA: "observation.images.image2"}
STATE_KEY, ACTION_KEY = "observation.state", "action"
# The kinds of lerobot policy that turn noise into a chunk of actions.
FLOW_POLICIES = ("pi0", "pi05", "smolvla")
NAME_FIX = "give a lerobot checkpoint of pi-zero, pi0.5 or SmolVLA for LIBERO, by Hub name or folder"


class LerobotPolicy:
    """A lerobot checkpoint of a flow policy that was trained on LIBERO, with its own normalisation and tokenizer."""

    cameras: tuple[str, ...] = tuple(IMAGE_KEYS)

    def __init__(self, name: str, device: str = "cuda") -> None:
        if importlib.util.find_spec("lerobot") is None:
            raise SetupError("pi-zero and its kin need lerobot, on Python 3.12 or later: pip install '.[pi0]'")
        config = _load_config(name, device)
        self.horizon = int(config.chunk_size)
        self.noise_dim = int(config.max_action_dim)
        self._device = device
        self._preprocess, self._postprocess = _load_processors(name, config)
        _check_features(name, config, self._preprocess, self._postprocess)
        self._model = _load_weights(name, config)

    def act(self, scene: Scene, noise: np.ndarray) -> np.ndarray:
        return self.act_batch([scene], noise[None])[0]

    @torch.no_grad()
    def act_batch(self, scenes: Sequence[Scene], noises: np.ndarray) -> np.ndarray:
        batch = self._preprocess(observation_batch(*scenes))
        with _tensor_float_32():
            actions = self._model.predict_action_chunk(batch, noise=torch.from_numpy(noises).to(self._device))
        return self._postprocess(actions).float().cpu().numpy()


@contextlib.contextmanager
def _tensor_float_32() -> Iterator[None]:
    """Lets a GPU multiply float32 matrices as TF32, as lerobot's own evaluation does. That uses its tensor cores."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_tf32
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def observation_batch(*scenes: Scene) -> dict[str, Any]:
    """The scenes as lerobot's own LIBERO evaluation gives them to a policy's preprocessor."""
    states = torch.from_numpy(np.stack([scene.state for scene in scenes]))
    batch: dict[str, Any] = {STATE_KEY: states, "task": [scene.instruction for scene in scenes]}
    for camera, key in IMAGE_KEYS.items():
        # LIBERO's training data has raw frames turned by 180°, which is the upright view in a mirror.
        mirrored = torch.from_numpy(np.stack([scene.images[camera][:, ::-1] for scene in scenes]))
        batch[key] = mirrored.permute(0, 3, 1, 2).float() / 255
    return batch


def _load_config(name: str, device: str) -> Any:
    import lerobot.policies.factory  # noqa: F401  This registers the kinds of policy.
    from lerobot.configs import PreTrainedConfig

    try:
        config = PreTrainedConfig.from_pretrained(name)
    except Exception as error:  # the Hub client and the config parser raise many kinds
        raise SetupError(f"no lerobot checkpoint at {name} ({first_line(error)}): {NAME_FIX}") from error
    if config.type not in FLOW_POLICIES:
        raise SetupError(f"{name} is a {config.type} policy: {NAME_FIX}")
    if getattr(config, "use_visual_memory", False) or getattr(config, "use_proprioceptive_memory", False):
        raise SetupError(f"{name} remembers every frame, but is queried once a chunk: give a checkpoint without memory")
    config.device = device
    # Training settings that a checkpoint may carry. Compiled CUDA graphs cannot share a GPU with a scoring thread.
    config.compile_model = config.gradient_checkpointing = False
    return config


def _load_processors(name: str, config: Any) -> tuple[Any, Any]:
    from lerobot.policies.factory import make_pre_post_processors

    try:
        return make_pre_post_processors(
            config, name, preprocessor_overrides={"device_processor": {"device": config.device}}
        )
    except Exception as error:  # lerobot wraps some of its steps' errors and passes others on
        raise SetupError(
            f"the processors of {name} did not load ({first_line(error)}): check that it has policy_preprocessor.json, "
            "and for a gated tokenizer, such as PaliGemma's, accept the licence and run `hf auth login`"
        ) from error


def _check_features(name: str, config: Any, preprocess: Any, postprocess: Any) -> None:
    """lerobot blanks a camera that it cannot find, and skips normalisation when it has no statistics."""
    renamed = {old: new for step in preprocess.steps for old, new in getattr(step, "rename_map", {}).items()}
    for key in IMAGE_KEYS.values():
        if renamed.get(key, key) not in config.image_features:
            raise SetupError(f"{name} does not read the camera {key}: {NAME_FIX}")
    if tuple(config.output_features[ACTION_KEY].shape) != (7,):
        raise SetupError(f"{name} does not give LIBERO's 7 actions: {NAME_FIX}")
    for key, pipeline in ((STATE_KEY, preprocess), (ACTION_KEY, postprocess)):
        if not any(key in (getattr(step, "stats", None) or {}) for step in pipeline.steps):
            raise SetupError(f"{name} has no normalisation statistics for {key}: {NAME_FIX}")


def _load_weights(name: str, config: Any) -> Any:
    """pi-zero and pi0.5 print a failure to load and return random weights, so this watches the load itself."""
    from lerobot.policies.factory import get_policy_class

    policy_class: Any = get_policy_class(config.type)

    class WatchedPolicy(policy_class):
        loaded = False

        def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
            # A strict load raises if a weight is missing, here or in lerobot's loader.
            result = super().load_state_dict(*args, **kwargs)
            self.loaded = True
            return result

    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            model = WatchedPolicy.from_pretrained(name, config=config, strict=True)
        if model.loaded:
            return model.eval().requires_grad_(False)
        cause = printed.getvalue().partition("Could not load")[2]
    except Exception as error:  # The Hub client, safetensors and torch raise many kinds.
        cause = str(error)
    raise SetupError(f"the weights of {name} did not load ({' '.join(cause.split())[:300]}): {NAME_FIX}")
