import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from llmv_rl import Verifier
from llmv_rl.backends.local.kernels import choice as kernel_choice
from llmv_rl.backends.local.kernels import plain as kernels
from llmv_rl.backends.local.kernels.choice import Heads, check_kernels, choose_kernels
from llmv_rl.backends.local.kernels.plain import Blocks, Kernels
from llmv_rl.backends.local.plan import plan_prefixes
from llmv_rl.errors import VerifierWarning
from support.tiny_models import tiny_text_model

pytestmark = pytest.mark.filterwarnings("ignore:only .* is on the scale")

CPU = torch.device("cpu")


@pytest.mark.parametrize("window", [None, 3])
def test_a_block_gets_just_the_keys_that_its_queries_see(window):
    rng = np.random.default_rng(0)
    for _ in range(100):
        plan = plan_prefixes([rng.integers(0, 2, rng.integers(1, 9)) for _ in range(rng.integers(1, 12))])
        queries = np.sort(rng.choice(len(plan), rng.integers(1, len(plan) + 1), replace=False))
        keys = rng.permutation(len(plan))
        related = plan.sees(queries, keys)
        expected = related & (plan.depth[queries, None] - plan.depth[keys] < (window or np.inf))
        seen = np.zeros_like(expected)
        for span, rows, mask in Blocks.of(
            plan, queries, keys, int(rng.integers(1, 6)), window, torch.ones(1), 1
        ).masked:
            assert rows.tolist() == np.flatnonzero(related[span].any(axis=0)).tolist()
            seen[span, rows.numpy()] = (mask == 0).numpy()
        assert np.array_equal(seen, expected)


@pytest.mark.parametrize("name", ["qwen3", "llama_biased"])
def test_the_products_for_large_weights_give_the_same_scores(name, monkeypatch):
    verifier = Verifier.from_model(*tiny_text_model(name), min_mass=0, batch_tokens=64)
    expected = verifier.score("1 + 1", ["2", "3"])
    monkeypatch.setattr(kernels, "LARGE_WEIGHT", 0)
    verifier.backend.forget()
    np.testing.assert_allclose(verifier.score("1 + 1", ["2", "3"]), expected, atol=1e-5)


class DropsTheWindow(Kernels):
    def attend(self, query, key, value, blocks, scale):
        return super().attend(query, key, value, Blocks(**vars(blocks) | {"horizon": None}), scale)


class SeesOneSibling(Kernels):
    def attend(self, query, key, value, blocks, scale):
        return super().attend(query, key, value, Blocks(**vars(blocks) | {"stop": blocks.stop + 1}), scale)


class DropsTheNorm(Kernels):
    def rotate(self, heads, norm, cos, sin):
        return super().rotate(heads, None, cos, sin)


class LeavesANaN(Kernels):
    def gate(self, gates, ups):
        return super().gate(gates, ups).index_fill_(0, torch.tensor(5), torch.nan)


class CannotBeBuilt(Kernels):
    def gate(self, gates, ups):
        raise RuntimeError("no C compiler")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_tells_rounding_from_faults(dtype):
    check_kernels(Kernels(), CPU, dtype, Heads(4, 2, 16))
    for faulty in (DropsTheWindow, SeesOneSibling, DropsTheNorm, LeavesANaN):
        with pytest.raises(ArithmeticError):
            check_kernels(faulty(), CPU, dtype, Heads(4, 2, 16))


@pytest.mark.parametrize("faulty", [SeesOneSibling, CannotBeBuilt])
def test_kernels_that_fail_their_check_give_way_with_a_warning(faulty, monkeypatch, request):
    request.addfinalizer(choose_kernels.cache_clear)
    monkeypatch.setattr(kernel_choice, "_fused_kernels", lambda *_: None)
    choose_kernels.cache_clear()
    expected = Verifier.from_model(*tiny_text_model(), min_mass=0).score("1 + 1", ["2", "3"])
    monkeypatch.setattr(kernel_choice, "_fused_kernels", lambda *_: faulty())
    choose_kernels.cache_clear()
    with pytest.warns(VerifierWarning, match="fused kernels do not work"):
        scores = Verifier.from_model(*tiny_text_model(), min_mass=0).score("1 + 1", ["2", "3"])
    assert np.array_equal(scores, expected)


@pytest.mark.slow
def test_the_triton_kernels_pass_their_check_in_tritons_interpreter():
    pytest.importorskip("triton")
    program = """
import torch
from llmv_rl.backends.local.kernels.choice import Heads, check_kernels
from llmv_rl.backends.local.kernels.triton import TritonKernels

check_kernels(TritonKernels(), torch.device("cpu"), torch.float16, Heads(3, 1, 24))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    "dtype, heads",
    [
        (torch.float32, Heads(4, 2, 16)),
        (torch.float16, Heads(9, 3, 64)),
        (torch.bfloat16, Heads(32, 8, 128)),
        (torch.bfloat16, Heads(28, 4, 128)),
        (torch.bfloat16, Heads(8, 4, 256)),
    ],
)
def test_a_gpu_gets_the_triton_kernels(dtype, heads):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the kernels need Ampere or later")
    assert type(choose_kernels(torch.device("cuda", 0), dtype, heads)).__name__ == "TritonKernels"
