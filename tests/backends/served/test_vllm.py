"""Against a real vLLM in its own environment: LLMV_VLLM_PYTHON=/path/to/python pytest -s on this file"""

import json
import os
import pickle
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from llmv_rl import Verifier, VerifierError
from support.agreement import LETTERS, frame_prompts, largest_gaps, text_prompts
from support.servers import VLLM_ENVIRONMENT, VLLM_PYTHON, vllm_server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not VLLM_PYTHON, reason="needs a real vLLM: set LLMV_VLLM_PYTHON, as benchmarks/README.md says"),
    pytest.mark.filterwarnings("ignore:only .* is on the scale"),
]

WHOLE_FRAMES = json.dumps({"do_image_splitting": False, "size": {"longest_edge": 512}})
CASES = {
    "text": ("HuggingFaceTB/SmolLM2-135M-Instruct", text_prompts, {}),
    "frames": ("HuggingFaceTB/SmolVLM-256M-Instruct", frame_prompts, {"limit_mm_per_prompt": {"image": 3}}),
}
IN_PROCESS = """
import pickle, sys
from dataclasses import replace
from llmv_rl import Verifier

model, options, prompts = pickle.load(sys.stdin.buffer)
verifier = Verifier.from_vllm(model, style="paper", dtype="float32", enforce_eager=True, max_model_len=1024, **options)
analyses = [verifier.backend.analyse([replace(prompts[0], prefill="")], 8, [seed])[0].text for seed in (1, 1, 2)]
with open(sys.argv[1], "wb") as file:
    pickle.dump((verifier.backend.read(prompts, verifier.scale), analyses), file)
"""


@pytest.fixture(scope="module", params=CASES)
def case(request):
    model, write, options = CASES[request.param]
    return model, options, write(), Verifier.from_pretrained(model, device="cpu").backend.read(write(), LETTERS)


def check(readings, analyses, exact):
    assert max(largest_gaps(readings, exact)) < 0.01
    assert [each.prompt_tokens for each in readings] == [each.prompt_tokens for each in exact]
    assert analyses[0] == analyses[1] != analyses[2]


def test_served(case, tmp_path):
    model, options, prompts, exact = case
    flags = ["--limit-mm-per-prompt.image=3", "--mm-processor-kwargs", WHOLE_FRAMES] if options else []
    with vllm_server(model, "--max-model-len=1024", *flags, log=tmp_path / "log") as server:
        verifier = Verifier.from_server(server.url, model, "answer", style="paper")
        opening = replace(prompts[0], prefill="")
        analyses = [verifier.backend.analyse([opening], 8, [seed])[0].text for seed in (1, 1, 2)]
        check(verifier.backend.read(prompts, LETTERS), analyses, exact)
        with pytest.raises(VerifierError, match="context limit"):
            verifier.score("task", ["Add one more. " * 400])
        with pytest.raises(VerifierError, match="no model 'other'"):
            Verifier.from_server(server.url, "other")
        error, named = (VerifierError, "image limit") if options else (ValueError, "takes no frames")
        with pytest.raises(error, match=named):
            verifier.score("task", [[frame_prompts()[0].frames[0].pixels] * 4])


def test_in_process(case, tmp_path):
    model, options, prompts, exact = case
    environment = os.environ | VLLM_ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).parents[3])}
    command = [VLLM_PYTHON, "-c", IN_PROCESS, tmp_path / "result"]
    subprocess.run(command, input=pickle.dumps((model, options, prompts)), env=environment, check=True)
    check(*pickle.loads((tmp_path / "result").read_bytes()), exact)
