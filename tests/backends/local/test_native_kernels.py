import shutil
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from llmv_rl import Verifier
from llmv_rl.backends.local.frames import NativeVisionAttention
from llmv_rl.backends.local.kernels import native as native_kernels
from llmv_rl.backends.local.kernels.choice import Heads, choose_kernels
from llmv_rl.backends.local.kernels.native import NativeKernels
from llmv_rl.backends.local.kernels.plain import Blocks, Kernels
from llmv_rl.backends.local.plan import plan_prefixes
from llmv_rl.errors import VerifierWarning
from support.tiny_models import tiny_text_model

pytestmark = [
    pytest.mark.filterwarnings("ignore:only .* is on the scale"),
    pytest.mark.skipif(
        not (sys.platform == "linux" and shutil.which("cc") and torch.cpu._is_avx2_supported()),
        reason="needs Linux, a C compiler and AVX2",
    ),
]

CPU = torch.device("cpu")
HAS_BFLOAT16, HAS_AMX = torch.cpu._is_avx512_bf16_supported(), torch.cpu._is_amx_tile_supported()
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 0.01}


@pytest.fixture(params=["float32-native", "float32-haswell", "bfloat16-native"])
def built(request):
    """The kernels and their precision. Haswell has AVX2's narrower vectors."""
    precision, architecture = request.param.split("-")
    if precision == "bfloat16" and not HAS_BFLOAT16:
        pytest.skip("needs AVX512-BF16")
    dtype = getattr(torch, precision)
    return NativeKernels(dtype, architecture), dtype


@pytest.fixture
def unchosen():
    for cached in (choose_kernels, native_kernels._compile):
        cached.cache_clear()
    yield
    choose_kernels.cache_clear()


def draw(rng, dtype, *shape):
    return torch.from_numpy(rng.standard_normal(shape)).to(dtype)


def assert_rows_close(found, expected, dtype):
    assert found.dtype == dtype and found.shape == expected.shape
    assert ((found - expected).norm(dim=-1) <= TOLERANCE[dtype] * expected.norm(dim=-1)).all()


def chain(length):
    return plan_prefixes([np.zeros(length, dtype=np.int64)]), np.arange(length), np.arange(length)


def attend(kernels, plan, queries, keys, query, key, value, scale, window=None):
    size, group = kernels.block_size(query, key), query.shape[1] // key.shape[1]
    return kernels.attend(query, key, value, Blocks.of(plan, queries, keys, size, window, query, group), scale)


@pytest.mark.slow
def test_attention_equals_a_dense_softmax_on_random_trees(built):
    kernels, dtype = built
    rng = np.random.default_rng(0)
    for _ in range(60):
        sequences = [np.repeat(rng.integers(0, 2, 4), rng.integers(1, 50, 4)) for _ in range(rng.integers(1, 6))]
        plan = plan_prefixes(sequences)
        queries = np.sort(rng.choice(len(plan), rng.integers(1, len(plan) + 1), replace=False))
        keys = rng.permutation(len(plan))
        key_heads, group, size = int(rng.integers(1, 3)), int(rng.choice([1, 3, 7, 24])), int(rng.choice([4, 20, 64]))
        # The larger scale spreads the logits past where weights are cut to 0.
        scale, window = rng.choice([size**-0.5, 3.0]), rng.choice([None, 1, 70])
        query = draw(rng, dtype, len(queries), key_heads * group, size)
        key, value = draw(rng, dtype, 2, key_heads, len(keys), size).transpose(1, 2) + 1

        visible = plan.sees(queries, keys) & (plan.depth[queries, None] - plan.depth[keys] < (window or np.inf))
        wide_key, wide_value = (each.double().repeat_interleave(group, dim=1) for each in (key, value))
        logits = torch.einsum("qhd,khd->hqk", query.double(), wide_key) * scale
        weights = logits.masked_fill(torch.from_numpy(~visible), -torch.inf).softmax(-1)
        expected = torch.einsum("hqk,khd->qhd", weights, wide_value)
        assert_rows_close(attend(kernels, plan, queries, keys, query, key, value, scale, window), expected, dtype)


def test_norms_and_rotations_equal_float64_at_any_width(built):
    kernels, dtype = built
    rng = np.random.default_rng(0)
    for size in (2, 14, 16, 34, 128):
        heads = draw(rng, dtype, 5, 3, size) * torch.tensor([0.01, 1, 100], dtype=dtype)[:, None]
        cos, sin = draw(rng, dtype, 2, 5, size // 2)
        norm = SimpleNamespace(weight=draw(rng, dtype, size), variance_epsilon=1e-4)
        wide = heads.double()
        assert_rows_close(kernels.normalize(heads, norm), Kernels().normalize(wide, norm), dtype)
        for each in (None, norm):
            expected = Kernels().rotate(wide, each, cos.double(), sin.double())
            assert_rows_close(kernels.rotate(heads.clone(), each, cos, sin), expected, dtype)


@pytest.mark.parametrize(
    "batch, options, native",
    [
        (1, {}, True),
        (1, {"scale": 0.7, "attn_mask": None, "dropout_p": 0.0, "is_causal": False}, True),
        (1, {"is_causal": True}, False),
        (1, {"attn_mask": torch.arange(101)[None] < 60}, False),
        (2, {}, False),
    ],
)
def test_a_vision_tower_gets_the_kernel_only_where_every_patch_sees_every_other(batch, options, native, monkeypatch):
    tensors = draw(np.random.default_rng(0), torch.float32, 3, batch, 2, 101, 12)
    choose_kernels(CPU, torch.float32, Heads(2, 2, 12))
    calls, original = [], NativeKernels.attend
    monkeypatch.setattr(NativeKernels, "attend", lambda *arguments: calls.append(1) or original(*arguments))
    with NativeVisionAttention():
        found = torch.nn.functional.scaled_dot_product_attention(*tensors, **options)
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors.double(), **options)
    assert_rows_close(found, expected, torch.float32)
    assert len(calls) == native


def test_a_nan_reaches_the_output(built):
    kernels, dtype = built
    query, key, value = draw(np.random.default_rng(0), dtype, 3, 200, 1, 8)
    key[70, 0, 3] = torch.nan
    found = attend(kernels, *chain(200), query, key, value, 1.0)
    assert found[:70].isfinite().all() and found[70:].isnan().all()


def test_what_c_cannot_read_is_refused(built):
    kernels, dtype = built
    heads, short = torch.ones(5, 2, 16, dtype=dtype), torch.ones(5, 4, dtype=dtype)
    with pytest.raises(RuntimeError, match="shape"):
        kernels.rotate(heads, None, short, short)
    with pytest.raises(RuntimeError, match="shape"):
        kernels.normalize(heads, SimpleNamespace(weight=short[0], variance_epsilon=0.1))
    with pytest.raises(RuntimeError, match="shape"):
        attend(kernels, *chain(5), heads, heads, heads[..., :8], 1.0)
    with pytest.raises(RuntimeError, match="on meta"):
        kernels.normalize(heads, SimpleNamespace(weight=heads[0, 0].to("meta"), variance_epsilon=0.1))


def test_tensors_of_another_precision_are_read_as_what_they_are(built):
    kernels, dtype = built
    other = torch.bfloat16 if dtype == torch.float32 else torch.float32
    query, key, value = draw(np.random.default_rng(0), other, 3, 30, 2, 16)
    norm = SimpleNamespace(weight=key[0, 0], variance_epsilon=0.1)
    assert_rows_close(kernels.normalize(query.to(dtype), norm), Kernels().normalize(query.double(), norm), dtype)
    expected = attend(Kernels(), *chain(30), query.double(), key.double(), value.double(), 0.25)
    assert_rows_close(attend(kernels, *chain(30), query, key, value, 0.25), expected, other)


@pytest.mark.parametrize(
    "dtype, heads, kind",
    [
        (torch.float32, Heads(32, 8, 128), NativeKernels),
        (torch.float32, Heads(24, 1, 512), NativeKernels),
        (torch.bfloat16, Heads(9, 3, 64), NativeKernels if HAS_BFLOAT16 and not HAS_AMX else Kernels),
        (torch.float32, Heads(32, 1, 64), Kernels),
        (torch.float32, Heads(1, 1, 516), Kernels),
        (torch.float32, Heads(4, 2, 6), Kernels),
        (torch.float16, Heads(4, 2, 16), Kernels),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_cpu_gets_the_native_kernels_for_the_heads_that_fit(dtype, heads, kind):
    assert type(choose_kernels(CPU, dtype, heads)) is kind


@pytest.mark.parametrize("name", ["qwen3", "llama_biased"])
@pytest.mark.slow
def test_without_a_compiler_the_scores_are_the_same_and_nothing_warns(name, unchosen, monkeypatch, tmp_path):
    verifier = Verifier.from_model(*tiny_text_model(name), min_mass=0, batch_tokens=64)
    expected = verifier.score("1 + 1", ["2", "3"])
    monkeypatch.setenv("PATH", str(tmp_path))
    choose_kernels.cache_clear()
    with warnings.catch_warnings(action="error"):
        assert type(choose_kernels(CPU, torch.float32, Heads(4, 2, 16))) is Kernels
    np.testing.assert_allclose(verifier.score("1 + 1", ["2", "3"]), expected, atol=1e-5)


def test_a_compiler_that_fails_is_named_in_a_warning(unchosen, monkeypatch):
    monkeypatch.setattr(native_kernels, "_FLAGS", ["--no-such-flag"])
    with pytest.warns(VerifierWarning, match="cc failed: .*no-such-flag"):
        assert type(choose_kernels(CPU, torch.float32, Heads(4, 2, 16))) is Kernels
