from dataclasses import dataclass
from typing import Literal

import pytest

from llmv_rl import Verifier
from llmv_rl.backends.scripted import ScriptedBackend
from llmv_rl.flags import Parser, add_options, from_options, nested, option, to_options
from llmv_rl.verifier import VerifierConfig


@dataclass(frozen=True)
class Toy:
    seed: int = option(0, "", minimum=0)
    model: str = option("policy", "")
    guard: bool = option(False, "")
    stop_at: float | None = option(0.5, "", maximum=1)
    split: Literal["lines", "words"] | None = option("lines", "")
    reward: str | None = option("mine", "")
    verifier: VerifierConfig = nested(VerifierConfig("judge", retries=40), omit=["view"])


def given(kind, line, **arguments):
    parser = Parser()
    add_options(parser, kind, **arguments)
    return vars(parser.parse_args(line.split()))


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("", {}),
        ("--guard", {"guard": True}),
        ("--guard true --seed 3", {"guard": True, "seed": 3}),
        ("--guard=False", {"guard": False}),
        ("--stop_at=1 --reward=my_task:is_right", {"stop_at": 1.0, "reward": "my_task:is_right"}),
        ("--stop-at None --split none --reward none", {"stop_at": None, "split": None, "reward": "none"}),
        ("--verifier-url=", {"verifier_url": None}),
        ("--model a --verifier b", {"model": "a", "verifier": "b"}),
    ],
)
def test_a_command_line_gives_only_what_it_says(line, values):
    assert given(Toy, line) == values


@pytest.mark.parametrize(
    "line",
    [
        "--guard maybe",
        "--seed 1.5",
        "--seed -1",
        "--stop-at 2",
        "--stop-at nan",
        "--split x",
        "--view reply",
        "--see 1",
    ],
)
def test_a_wrong_flag_is_named(line):
    with pytest.raises(ValueError, match=line.split()[0]):
        from_options(Toy, given(Toy, line))


def test_nested_settings_keep_their_parents_defaults_share_its_flags_and_come_back_from_flat_values():
    toy = from_options(Toy, given(Toy, "--seed 3 --verifier-url http://127.0.0.1:1"))
    assert toy.verifier == VerifierConfig("judge", seed=3, url="http://127.0.0.1:1", retries=40)
    assert from_options(Toy, to_options(toy)) == toy and "view" not in to_options(toy)


def test_a_verifier_is_named_either_way_and_a_flag_may_take_several_values():
    values = {"verifier": "m", "verifier_url": "u", "style": ["paper", "plain"]}
    for line in (
        "--model m --base-url u --style paper plain",
        "--verifier m --verifier-url u --style paper --style plain",
    ):
        assert given(VerifierConfig, line, several=["style"]) == values
    with pytest.raises(ValueError, match="required"):
        given(VerifierConfig, "")


def test_a_config_with_no_flags_asks_as_the_library_does():
    def prompts(**arguments):
        asked = []
        Verifier(ScriptedBackend(lambda prompt: asked.append(prompt) or 0.5), **arguments).score("task", ["reply"])
        return asked

    assert prompts(**VerifierConfig("judge").verifier_arguments()) == prompts()


@pytest.mark.parametrize("name", ["backend_options", "analyst_options"])
def test_a_misspelt_backend_option_is_a_value_error(name):
    url = "http://127.0.0.1:1"
    config = VerifierConfig("m", url=url, reasoning_tokens=9, analyst="a", analyst_url=url, **{name: '{"timeot": 5}'})
    with pytest.raises(ValueError, match="timeot"):
        config.load()
