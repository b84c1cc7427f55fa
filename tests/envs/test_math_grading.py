from concurrent.futures import ThreadPoolExecutor

import math_verify.grader
import pytest
from math_verify.errors import TimeoutException

from llmv_envs.math import grading
from llmv_envs.math.grading import GraderTimeoutWarning, has_box, is_correct, timeouts

# A gold, then the boxed answers that it accepts, then after "but not" those that it rejects.
ANSWERS = r"""
25 ; 25\% ; 25 % ; 25\text{ percent} ; 25\text{\%} ; 25\% \text{ more} ; 025 ; 25.0 ; 25. ; but not ; 2.5 ; 2500\%x
25\% ; 25 ; 25 \% ; 0.25 ; \frac14 ; 25.0\% ; but not ; 0.25\% ; 2500\% ; 26\%
0.25 ; 25\% ; .25 ; 1/4 ; ¼ ; but not ; 25
12.5 ; 12.5\% ; 12\frac{1}{2}\% ; 12 1/2 ; 12{,}5 ; 12½
33\frac{1}{3}\% ; \frac{1}{3} ; \frac{100}{3}\% ; but not ; 33\%
0.56 = 56\% ; 0.56 ; 56\%
5.2e4 ; 5.2\times10^{4} ; 52000 ; 52,000 ; 5.2 \cdot 10^4 ; 5.2E+04 ; 5.2×10⁴ ; but not ; 5.2 ; 5.2e5
1.1e2 ; 110 ; 1.1\times10^2
4.5e33 ; 4.5 \times 10^{33} \text{ erg/s} ; 45\times10^{32} ; but not ; 4.6\times10^{33}
1e-5 ; 10^{-5} ; 0.00001 ; \frac{1}{100000} ; but not ; 10^{-6} ; 0
2e-1 ; 0.2 ; -1 + 2e
3\times10^{-19} ; 3e-19 ; \frac{3}{10^{19}} ; 0.3\times 10^{-18} ; but not ; 8\times10^{-19} ; 8×10⁻¹⁹ ; 0
1.602e-19 ; 1.602 \times 10^{-19}\,\mathrm{C} ; but not ; 1.604\times10^{-19}
\frac{1}{3^{60}} ; 3^{-60} ; but not ; \frac{1}{3^{61}} ; 0 ; 0.0
\frac{1}{2004!} ; but not ; \frac{1}{2006!}
1-\frac{1}{2^{400}} ; but not ; 1-\frac{1}{2^{401}} ; 1
e^{-50} ; but not ; e^{-51}
0.0000003 ; 3\times10^{-7} ; but not ; 0.0000004
(1, 0.0000003, 2) ; but not ; (1, 0.0000004, 2)
\frac{1}{3} ; 0.333333 ; 0.3333333333 ; but not ; 0.33
\frac{1}{30000} ; 0.0000333333333 ; but not ; 0.00003
7 (pears) ; 7 ; 7\text{ pears} ; 7 pears ; \text{7 pears} ; \text{seven} ; but not ; 8
2.5 (miles per hour) ; 2.5 ; \frac52 \text{ mph}
1,200 (cm2) ; 1200 ; 1{,}200\text{ cm}^2
3/4 (m) ; 0.75
$\frac{1}{2}$ ; 0.5 ; \dfrac12 ; \(\frac{1}{2}\) ; \mathbf{\frac{1}{2}} ; 1/2\text{ cup}
$(1,2)$, $(3,4)$ ; (3,4), (1,2) ; but not ; (1,2)
(3,\infty) ; x>3 ; 3 < x ; x \in (3, +\infty) ; \{x \mid x > 3\} ; but not ; x\ge3 ; x<3 ; 2x>6
x\in[-1,4] ; -1\le x\le 4 ; [-1,4] ; 4 \geq x \geq -1 ; -1 ≤ x ≤ 4 ; but not ; -1<x\le4
x \leqslant 2 ; (-\infty, 2] ; 2 \ge x ; but not ; y \le 2 ; 2
(-\infty,1)\cup(3,\infty) ; x<1 \text{ or } x>3 ; but not ; x<1
12500 ; 12\,500 ; 12 500 ; 12{,}500 ; 12,\!500 ; \$12,500 ; 12~500 ; 12,500\text{ dollars} ; x = 12,500 ; €12\ 500
251 ; but not ; 1\,250 ; 1 250
5 ; x=5 ; 2+3=5 ; 5 cm ; 5cm ; 5 m ; 5\,\mathrm{m/s^2} ; 5^\circ ; 5°C ; \approx 5 ; but not ; 2 3 ; 2(3) ; 4, 5 ; 5x ; 5!
18 ; 18\text{ eggs a day} ; \text{Answer: } 18 ; but not ; 18\text{, 19, 20 or 21} ; 18\text{ million} ; 18\text{ or more}
18 ; 18 \text{ times} ; but not ; 18\text{ is wrong} ; 18\text{ and a half} ; 18\text{ cm or }\frac12 ; 17 ?? 18 ; 18\text{k}
18 ; but not ; 18\text{ cm}, 19\text{ cm} ; \text{not } 18 ; 18\text{ hours }30\text{ minutes} ; 18 \text{ (or 19)}
0 ; a+b=0 ; but not ; 0\text{ or 1} ; 0\text{ is wrong} ; 5x - 7y + 11z + 4 = 0
1800000 ; 1.8\text{ million} ; \$1.8 million ; 1.8 \text{ million people} ; 1.800.000
3, 4 ; 4\text{ and }3 ; 3\text{ cm}, 4\text{ cm} ; 3 or 4 ; x=3 \text{ or } x=4
61 ; **61** ; \textbf{61} ; \mathbf{61} ; `61` ; **61** apples ; \color{red}{61} ; **\$61**
2t ; t \cdot 2 ; but not ; 2 ; 2h
2 m ; 2m ; but not ; 2
10\text{ cm} ; 10 ; 10\text{ centimeters} ; but not ; 10\text{ km} ; 10 m
8\!:\!34 \text{ p.m.} ; 8:34\text{ PM} ; 08:34 ; but not ; 8:34\text{ a.m.} ; 4:17
52_8 ; 52 ; 52_{8} ; but not ; 52_9
\textbf{(C)}\ 18 ; 18 ; C ; \text{(C)} ; \text{(C) } 18 ; but not ; B ; \text{(B) } 18 ; \text{(C) } 19
\text{(C)} ; C ; \text{C} ; \textbf{(C) } 18 ; \text{C. a circle} ; but not ; \text{(C) or (D)} ; C, D ; D
\text{east} ; East ; \text{East} ; but not ; seat ; \text{west}
LQSX ; \text{LQSX} ; but not ; QLSX
2\sqrt{3} ; \sqrt{12} ; 2√3 ; √12 ; 2\sqrt3\text{ feet}
\left( 3, \frac{\pi}{2} \right) ; (3, \pi/2) ; (3, π/2) ; but not ; (\pi/2, 3)
3+2i ; 2\mathrm{i}+3 ; but not ; 5
\begin{pmatrix} 1 \\ 2 \end{pmatrix} ; \begin{bmatrix}1\\2\end{bmatrix} ; but not ; \begin{pmatrix} 2 \\ 1 \end{pmatrix}
2mg ; 2gm ; but not ; 2
\frac{1}{2} mgh ; but not ; \frac12
4 (dozen) ; 4 ; 4th
30 (%) ; 30\% ; 30
\$36 ; 36 \text{ dollars} ; but not ; 36^\circ
\frac{7}{6} ; 1.1\overline{6} ; but not ; 1.\overline{16}
np.arcsin(10/13) ; \arcsin\frac{10}{13}
"""  # noqa: RUF001, E501


@pytest.mark.parametrize("line", ANSWERS.strip().splitlines())
@pytest.mark.slow
def test_what_a_gold_accepts(line):
    accepted, _, rejected = line.partition(" ; but not")
    gold, *right = accepted.split(" ; ")
    wrong = rejected.split(" ; ")[1:]
    assert [given for given in right + wrong if is_correct(f"So \\boxed{{{given}}}.", gold)] == right


@pytest.mark.parametrize(
    "completion, right",
    [
        (r"\boxed{4}. No wait, \boxed{9}", True),
        (r"\boxed{9}. No wait, \boxed{4}", False),
        (r"\boxed{9} The result is in the \boxed{} above.", True),
        (r"\boxed{9}, in a \boxed as asked, like \boxed{...} or \boxed{\text{your answer}}", True),
        (r"It is \boxed{9}. Final answer: \boxed{", True),
        (r"It is \boxed{9}. Final answer: \boxed{9", True),
        (r"It is \boxed{9}. No, it is \boxed{1", False),
        (r"Put it in \boxed{ and go on } { \boxed{\boxed{9}}", True),
        (r"$\boxed 9$", True),
        (r"\boxed{}", False),
        (r"\boxed{9", False),
        ("The answer is 9.", False),
        pytest.param(r"\boxed{9}" + r"\boxed{" * 50_000, True, id="many"),
    ],
)
def test_which_box_is_graded(completion, right):
    assert is_correct(completion, "9") is right


def test_a_later_mention_does_not_undo_the_format():
    assert has_box(r"\boxed{9} is in the \boxed{}") and not has_box(r"\boxed{ }")


@pytest.mark.parametrize(
    "completion, gold, right",
    [
        ("2 + 3 = 5.", "5", True),
        ("5 + 1 = 6", "5", False),
        ("12-7=5", "5", True),
        ("It is -1,000.", "-1000", True),
        ("She lost -$5.", "5", False),
        ("The sum is 2 + 3 = ", "5", False),
        ("", "5", False),
        ("It is .5", "5", False),
        (r"It is $\frac{1}{5}$", "5", False),
        ("It is 25%.", "0.25", True),
        ("It is 3e5", "5", False),
    ],
)
def test_an_unboxed_answer_is_its_last_number(completion, gold, right):
    assert is_correct(completion, gold, require_box=False) is right


def stall(monkeypatch, times):
    """math-verify's comparison runs out of time, as when another program has the processor."""
    real, left = math_verify.grader.sympy_expr_eq, iter(range(times))

    def compare(*arguments):
        if next(left, None) is not None:
            raise TimeoutException
        return real(*arguments)

    monkeypatch.setattr(math_verify.grader, "sympy_expr_eq", compare)


def test_a_starved_comparison_is_tried_again(monkeypatch):
    stall(monkeypatch, 2)
    before = timeouts()
    assert is_correct(r"\boxed{\frac{2}{14}}", "1/7") and timeouts() == before


def test_a_time_out_is_counted_and_not_remembered(monkeypatch):
    stall(monkeypatch, 3)
    before = timeouts()
    with pytest.warns(GraderTimeoutWarning, match="ran out of time"):
        assert is_correct(r"\boxed{\frac{2}{22}}", "1/11") is None
    assert is_correct(r"\boxed{\frac{2}{22}}", "1/11") and timeouts() == before + 1


@pytest.mark.slow
def test_an_answer_that_cannot_be_worked_out_is_given_up(monkeypatch):
    monkeypatch.setattr(grading, "TIME_LIMITS", (1, 2))
    with pytest.warns(GraderTimeoutWarning):
        assert is_correct(r"\boxed{9^{9^{9^{9}}}}", "7") is None


def test_another_thread_gets_an_error_and_no_verdict():
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="main thread"):
        pool.submit(is_correct, r"\boxed{\frac{2}{26}}", "1/13").result()
