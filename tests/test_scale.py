import subprocess
import sys

import numpy as np
import pytest

from llmv_rl import Scale
from llmv_rl.scale import SCALES


def test_importing_the_package_loads_no_heavy_library():
    check = "import sys, llmv_rl; assert not {'torch', 'transformers', 'trl'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_missing_extra_is_named_with_its_install_command():
    code = "import sys; sys.modules['torch'] = None; import llmv_rl; llmv_rl.Verifier.from_pretrained('x')"
    assert 'pip install ".[local]"' in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr.decode()


def test_letters_run_from_t_to_a_and_are_renormalised():
    letters = SCALES["letters"]
    probabilities = np.zeros(20)
    probabilities[[letters.tokens.index("A"), letters.tokens.index("T")]] = 0.06, 0.04
    assert letters.expectation(probabilities) == pytest.approx(0.6)


def test_the_expectation_is_bounded_and_rises_as_mass_moves_up():
    rng = np.random.default_rng(0)
    for size in rng.integers(2, 21, 200):
        values = np.sort(rng.normal(size=size))
        scale, weights = Scale([f"s{i}" for i in range(size)], values), rng.dirichlet(np.ones(size))
        score = scale.expectation(weights)
        assert score == pytest.approx((weights @ values - values[0]) / np.ptp(values))
        weights[[0, -1]] = 0, weights[0] + weights[-1]
        assert 0 <= score < scale.expectation(weights) <= 1


def test_words_take_any_case_but_letters_do_not():
    assert set(Scale.spellings("A")) == {"A", " A"}
    assert set(Scale.spellings("Yes")) == {"Yes", " Yes", "yes", " yes", "YES", " YES"}


@pytest.mark.parametrize(
    "arguments", [(["A"],), (["A", "A"],), (["yes", "Yes"],), (["a b", "c"],), ([1, 2],), ("AB", [1, 1]), ("AB", [1])]
)
def test_a_bad_scale_is_refused(arguments):
    with pytest.raises(ValueError, match="scale"):
        Scale(*arguments)
