"""TRL's colocated engine needs a GPU, so a stand-in keeps its rules."""

import math
import sys
from pathlib import Path
from types import SimpleNamespace as Fields

import pytest

from llmv_rl import Verifier, VerifierError
from llmv_rl.backends.base import Excerpt, Prompt
from llmv_rl.scale import SCALES
from support.tiny_models import saved, tiny_text_model


@pytest.fixture
def engine(tmp_path, monkeypatch):
    def generate(inputs, sampling, **_):
        if any(getattr(each, "top_k", 0) <= 0 for each in sampling):
            raise ValueError("sampling distribution replay requires top_k > 0")
        ids = sampling[0].logprob_token_ids
        shares = {token: Fields(logprob=llm.others) for token in ids} | {ids[-1]: Fields(logprob=math.log(0.55))}
        written = Fields(logprobs=[shares], token_ids=[0])
        return [Fields(outputs=[written], prompt_token_ids=[0], num_cached_tokens=0)] * len(inputs)

    monkeypatch.setitem(sys.modules, "vllm", Fields(LLM=None, SamplingParams=Fields))
    parallel = Fields(distributed_executor_backend="external_launcher", tensor_parallel_size=1)
    llm = Fields(
        llm_engine=Fields(vllm_config=Fields(parallel_config=parallel), is_sleeping=lambda: False),
        model_config=Fields(tokenizer=saved(tmp_path, *tiny_text_model()), max_model_len=2000),
        generate=generate,
        others=-40.0,
    )
    yield llm
    del sys.modules["llmv_rl.backends.vllm_engine"]


def test_an_engine_that_is_built_later_and_filters_its_samples_is_read(engine):
    trainer = Fields()
    verifier = Verifier.from_vllm(lambda: trainer.llm, "answer", style="paper")
    trainer.llm = engine
    assert verifier.score("task", ["one"]) == pytest.approx([1])
    engine.others = -9999.0
    with pytest.raises(VerifierError, match="-9999"):
        verifier.score("task", ["one"])
    with pytest.raises(ValueError, match="give a function"):
        Verifier.from_vllm(None)


def test_a_reading_says_whether_its_prompt_was_shortened(engine):
    backend = Verifier.from_vllm(engine).backend
    readings = backend.read([Prompt((Excerpt("word " * count),), "") for count in (10, 5000)], SCALES["letters"])
    assert [reading.shortened for reading in readings] == [False, True]


def test_the_identity_that_score_caches_hold_needs_no_engine(engine):
    from llmv_rl.backends.vllm_engine import VllmBackend

    folder = engine.model_config.tokenizer
    backend = VllmBackend(folder, 900, max_model_len=500, dtype="float32", hf_token="secret")
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(Path(folder).iterdir())]
    assert backend.identity == f"""['vllm', "{files}", 900, [('dtype', 'float32'), ('max_model_len', 500)]]"""
