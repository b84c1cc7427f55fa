import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from llmv_rl import RewardModel, Trajectory, Verifier
from support.independent import IndependentBackend
from support.tiny_models import SIZES, VISION_MODELS, saved, tiny_text_model, tiny_vision_model, with_random_norms

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* is on the scale")]

TASK = "put the ketchup in the tray"
TWO_CRITERIA = {"Goal": "Is it done?", "Safety": "Is it safe?"}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def frames(count, seed=0, shape=(32, 48, 3)):
    return list(np.random.default_rng(seed).integers(0, 256, (count, *shape), dtype=np.uint8))


def pair(model, processor, criteria=TWO_CRITERIA, **settings):
    independent = Verifier(IndependentBackend(model, processor), criteria, style="paper", min_mass=0)
    return Verifier.from_model(model, processor, criteria, style="paper", min_mass=0, **settings), independent


def tracked(verifier, steps):
    tracker = verifier.track(TASK)
    return [tracker.update(step) for step in steps]


@pytest.mark.parametrize("name", VISION_MODELS)
def test_batched_frames_equal_independent_passes(name, device):
    model, processor = tiny_vision_model(name)
    shared, independent = pair(with_random_norms(model).to(device), processor, batch_tokens=45)
    assert shared.backend.strategy() is not None
    # One camera, two cameras of different sizes, text, and a frame seen before.
    steps = [*frames(2), (frames(1, 1)[0], frames(1, 2, (64, 32, 3))[0]), "the gripper closes", frames(1)[0]]
    expected = independent.progress(TASK, steps)
    assert expected.std() > 1e-3
    assert shared.progress(TASK, steps) == pytest.approx(expected, abs=1e-4)
    assert tracked(shared, steps) == pytest.approx(expected, abs=1e-4)
    episodes = [frames(2, seed) for seed in range(2)] + ["only text"]
    assert shared.score(TASK, episodes) == pytest.approx(independent.score(TASK, episodes), abs=1e-4)
    ours, theirs = (np.array(each.rank(TASK, episodes, pivots=1).comparisons) for each in (shared, independent))
    assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.fixture(scope="module")
def smolvlm():
    return Verifier.from_pretrained(SMOLVLM, "robot", device="cpu").backend.source


def test_smolvlm_equals_independent_passes(smolvlm):
    shared, independent = pair(smolvlm.model, smolvlm.processor, {"Goal": "Is it done?"})
    steps = [np.zeros((64, 64, 3), np.uint8), *frames(1)]
    expected = independent.progress(TASK, steps)
    assert shared.backend.strategy() is not None
    assert shared.progress(TASK, steps) == pytest.approx(expected, abs=1e-4)
    assert tracked(shared, steps) == pytest.approx(expected, abs=1e-4)


def test_tiny_smolvlm2_equals_independent_passes(smolvlm):
    tokenizer = smolvlm.processor.tokenizer
    config = transformers.SmolVLMConfig(
        text_config=SIZES | dict(model_type="llama", vocab_size=len(tokenizer), initializer_range=0.15),
        vision_config=dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=512, patch_size=16),
        scale_factor=4,
        image_token_id=smolvlm.config.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    shared, independent = pair(transformers.AutoModelForImageTextToText.from_config(config).eval(), smolvlm.processor)
    assert shared.backend.strategy() is not None
    assert shared.progress(TASK, frames(2)) == pytest.approx(independent.progress(TASK, frames(2)), abs=1e-4)


def test_the_plain_path_takes_frames():
    shared, independent = pair(*tiny_vision_model())
    shared.backend.share_prefixes = False
    assert shared.progress(TASK, frames(2)) == pytest.approx(independent.progress(TASK, frames(2)), abs=1e-5)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_each_frame_is_encoded_once_and_the_tracker_reuses_its_work(name, device):
    model, processor = tiny_vision_model(name)
    verifier = Verifier.from_model(model.to(device), processor, TWO_CRITERIA, style="paper", min_mass=0, repeats=3)
    encoded = []
    model.model.visual.register_forward_pre_hook(
        lambda _, __, kwargs: encoded.append(len(kwargs["grid_thw"])), with_kwargs=True
    )
    episodes = [[Trajectory(TASK, frames(10, seed))] for seed in range(3)]
    together = RewardModel(verifier, "process")(episodes)
    assert sum(encoded) == 30
    assert together[1][0] == pytest.approx(verifier.progress(TASK, frames(10, 1)), abs=1e-5)

    encoded.clear()
    tracker, costs = verifier.track(TASK), []
    for frame in frames(8):
        tracker.update(frame)
        costs.append(tracker.usage.computed_tokens)
    assert sum(encoded) == 8
    assert len(set(np.diff(costs))) == 1


def test_later_frames_do_not_change_earlier_scores():
    verifier, _ = pair(*tiny_vision_model(), max_frames=4)
    first, second = (verifier.progress(TASK, frames(6) + frames(4, seed)) for seed in (1, 2))
    assert first[:6] == pytest.approx(second[:6], abs=1e-6)
    assert np.abs(first[6:] - second[6:]).min() > 1e-5
    assert tracked(verifier, frames(6) + frames(4, 1)) == pytest.approx(first, abs=1e-5)


def test_arrays_images_and_tensors_score_alike_from_a_saved_model(tmp_path):
    verifier = Verifier.from_pretrained(saved(tmp_path, *tiny_vision_model()), "robot", min_mass=0, dtype="float32")
    video = np.stack(frames(2))
    forms = [video, [Image.fromarray(frame) for frame in video], torch.from_numpy(video).permute(0, 3, 1, 2)]
    assert np.ptp(verifier.score(TASK, forms)) == 0


def test_a_text_model_refuses_frames():
    verifier = Verifier.from_model(*tiny_text_model())
    for call in (verifier.check_frames, lambda: verifier.progress(TASK, frames(1))):
        with pytest.raises(ValueError, match="reads text only"):
            call()
