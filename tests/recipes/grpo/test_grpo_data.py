from dataclasses import replace
from types import SimpleNamespace

import pytest
from transformers import LlamaConfig

from llmv_recipes.grpo.data import load_data
from llmv_recipes.grpo.memory import training_bytes
from llmv_recipes.grpo.settings import GrpoSettings
from llmv_recipes.runs.settings import parse_settings


def test_named_columns_are_used_in_the_file_that_has_them(tmp_path):
    (tmp_path / "own.csv").write_text("input,target\n2 + 3?,5\n")
    (tmp_path / "usual.csv").write_text("problem,answer\n4 + 4?,8\n")
    files = dict(train_data=str(tmp_path / "own.csv"), eval_data=str(tmp_path / "usual.csv"))
    rest = dict(eval_size=1, groups_per_step=1, instruction="", max_problem_tokens=99, problem_column="input")

    def load(answer_column):
        settings = SimpleNamespace(**files, **rest, answer_column=answer_column, reward=None, unsolved_in=None)
        return load_data(settings, lambda texts, verbose: {"input_ids": texts})

    assert [each["answer"][0] for each in load("target")] == ["5", "8"]
    with pytest.raises(ValueError, match=r"no column 'typo'.*--answer-column"):
        load("typo")


def test_short_generated_problems_are_not_sized_as_the_longest_allowed():
    config = LlamaConfig(hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9)
    settings = parse_settings(GrpoSettings, ["--preset=cpu"])
    from_a_file = replace(settings, train_data="problems.csv")
    assert training_bytes(config, settings, 4) < 4 * 2**30 < training_bytes(config, from_a_file, 4)


def test_lent_trust_with_no_guard_is_refused(capsys):
    with pytest.raises(SystemExit):
        parse_settings(GrpoSettings, ["--preset=cpu", "--provisional-trust=0", "--guard=false"])
    assert "--guard true" in capsys.readouterr().err
