"""Each trap on a GPU machine, set up here with a pretended card and a loopback Hub, and the line that names it."""

import os
import shutil
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from qwen import qwen_config

from llmv_recipes import grpo_math
from llmv_recipes.dsrl import checks as dsrl_checks
from llmv_recipes.grpo import checks as grpo_checks
from llmv_recipes.runs import doctor, machine
from llmv_recipes.runs.machine import GIB
from llmv_recipes.runs.models import Model
from llmv_rl.backends.local.kernels import choice
from llmv_rl.cli import main as llmv
from support.fake_api import FakeApi, chat_api
from support.fake_hub import GATED, fake_hub
from support.tiny_models import CHAT_TEMPLATE, saved, tiny_text_model

PALIGEMMA = "google/paligemma-3b-pt-224"


def qwen(size, vision=False):
    shards = {f"model-{index}.safetensors": size // 2 for index in range(2)}
    return shards | {
        "config.json": qwen_config("8b", vision).to_dict() | {"dtype": "bfloat16"},
        "model.safetensors.index.json": {"weight_map": {file: file for file in shards}},
        "tokenizer_config.json": {"chat_template": CHAT_TEMPLATE},
    }


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repositories = {
        "Qwen/Qwen3-8B": qwen(16_381_470_720),
        "Qwen/Qwen3-VL-8B-Instruct": qwen(17_534_247_392, vision=True),
        "lerobot/pi0_libero_finetuned": {
            "config.json": {"type": "pi0"},
            "model.safetensors": 14 * 10**9,
            "policy_preprocessor.json": {"steps": [{"config": {}}, {"config": {"tokenizer_name": PALIGEMMA}}]},
        },
        PALIGEMMA: {"tokenizer_config.json": {}},
        "DigitalLearningGmbH/MATH-lighteval": {},
        "HuggingFaceH4/MATH-500": {},
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=500 * GIB))
    with fake_hub(repositories, tmp_path / "hub", monkeypatch) as requests:
        yield SimpleNamespace(repositories=repositories, requests=requests)


@pytest.fixture
def h100(hub, monkeypatch):
    """A card as PyTorch would describe it, with everything installed. Its kernels are the plain ones."""
    card = SimpleNamespace(free=79 * GIB, total=79.6 * GIB, capability=(9, 0), missing=set())
    described = {"is_available": True, "device_count": 1, "get_device_name": "H100", "is_bf16_supported": True}
    for name, value in (described | {"get_arch_list": ["sm_75", "sm_90", "sm_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: card.capability)
    monkeypatch.setattr(machine, "gpu_memory", lambda device: (card.free, card.total))
    monkeypatch.setattr(machine, "choose_kernels", lambda *_: choice.Kernels())
    for module in (machine, grpo_checks, dsrl_checks):
        monkeypatch.setattr(module, "find_spec", lambda name: None if name in card.missing else True)
    return card


@pytest.fixture
def ask(capsys):
    """Each check's line by its name, and the exit status under 'exit'."""

    def run(*arguments):
        status = doctor.main(list(map(str, arguments)))
        lines = [line for line in capsys.readouterr().out.splitlines() if line.split(":")[0].islower()]
        assert status == any(line.startswith("error") for line in lines)
        return {line.split(": ")[1]: line for line in lines if ": " in line} | {"exit": status}

    return run


@pytest.fixture
def ask_dsrl(ask, monkeypatch):
    """Without the simulator's slow import, or a lerobot."""
    monkeypatch.setenv("LLMV_SKIP_CHECKS", "Renderer, lerobot,meshes")
    return lambda *flags: ask("dsrl_libero", *flags)


def says(line, status, *words):
    return line.startswith(status) and all(word in line for word in words)


def with_driver(version, folder, monkeypatch):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, {version}'\n")
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def test_both_gpu_presets_pass_on_an_80_gb_card_and_no_weights_are_fetched(h100, hub, ask, ask_dsrl):
    grpo, dsrl = ask("grpo_math"), ask_dsrl()
    assert all(line.startswith("ok") for name, line in grpo.items() if name != "exit"), grpo
    assert not any(str(line).startswith(("warning", "error")) for line in dsrl.values()), dsrl
    assert says(grpo["disk"], "ok", "15.3 GiB to download") and "self-check" in grpo["kernels"]
    assert all(path.endswith(".json") or path.startswith("/api/") for _, path in hub.requests)


def test_an_old_driver_is_named_and_does_not_get_the_cpu_preset(hub, ask, ask_dsrl, tmp_path, monkeypatch):
    with_driver("550.54.15", tmp_path, monkeypatch)
    for found in (ask("grpo_math"), ask_dsrl()):
        assert says(found["card"], "error", "550.54.15", "older than 580", "--preset cpu")
    assert says(ask_dsrl("--preset=cpu")["card"], "ok")


def test_a_cpu_build_of_torch_beside_a_card_is_named(hub, ask, tmp_path, monkeypatch):
    with_driver("580.95.05", tmp_path, monkeypatch)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert says(ask("grpo_math")["card"], "error", "CPU build", "./run")


def test_a_card_that_is_too_old_or_too_few(h100, ask, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert says(ask("grpo_math")["card"], "error", "--num_processes 1")
    h100.capability = 7, 0
    assert says(ask("grpo_math")["card"], "error", "no code for")


def test_a_missing_compiler_or_header_stops_grpo_and_slows_dsrl(h100, ask, ask_dsrl, tmp_path, monkeypatch):
    real = sysconfig.get_config_var
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: tmp_path if name == "INCLUDEPY" else real(name))
    assert says(ask("grpo_math")["compiler"], "error", "Python.h", "-dev")
    monkeypatch.setenv("CC", "no-such-compiler")
    assert says(ask("grpo_math")["compiler"], "error", "install gcc")
    assert says(ask_dsrl()["compiler"], "warning", "install gcc")


def test_a_missing_nvcc_is_named_where_vllm_would_compile(h100, ask, tmp_path, monkeypatch):
    h100.missing.add("flashinfer_jit_cache")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("LLMV_SKIP_CHECKS", "server,policy")
    assert says(ask("grpo_math")["nvcc"], "warning", "CUDA toolkit", "VLLM_USE_FLASHINFER_SAMPLER=0")
    assert "nvcc" not in ask("grpo_math", "--use-vllm=false")
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "0")
    assert says(ask("grpo_math")["nvcc"], "ok")
    assert says(ask("grpo_math", "--preset=paper")["nvcc"], "warning", "--gdn-prefill-backend triton")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(0o755)
    assert says(ask("grpo_math", "--preset=paper")["nvcc"], "ok", "bin/nvcc")


def test_every_failure_is_listed_by_the_doctor_and_by_the_recipe(h100, hub, ask, monkeypatch, capsys):
    h100.missing |= {"vllm", "wandb"}
    h100.free = 20 * GIB
    del hub.repositories["HuggingFaceH4/MATH-500"]
    found = ask("grpo_math", "--wandb")
    assert says(found["packages"], "error", "vllm, wandb", '".[vllm,wandb]"')
    assert says(found["held-out data"], "error", "HuggingFaceH4/MATH-500", "check the name")
    assert says(found["memory"], "error", "51.1 GiB", "20.0 GiB", "--vllm-memory")
    with pytest.raises(SystemExit, match="2"):
        grpo_math.main(["--wandb"])
    assert capsys.readouterr().err.splitlines() == [found[name] for name in ("packages", "held-out data", "memory")]


def test_memory_is_weighed_against_the_models(h100, ask, ask_dsrl):
    assert says(ask("grpo_math", "--vllm-memory=0.15")["memory"], "error", "raise --vllm-memory")
    assert says(ask("grpo_math", "--micro-batch-size=64")["memory"], "warning", "--micro-batch-size")
    h100.free = 22 * GIB
    assert says(ask_dsrl()["memory"], "error", "--verifier-device")
    assert ask_dsrl("--weight=0")["exit"] == 0


def test_a_full_disk(h100, ask, ask_dsrl, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=16 * GIB))
    assert says(ask("grpo_math")["disk"], "warning", "--output-dir")
    assert says(ask_dsrl()["disk"], "error", "29.4 GiB", "HF_HOME")


def test_the_released_gpu_presets_traps_are_named(h100, ask, ask_dsrl):
    found = ask("grpo_math", "--thinking=true", "--max-new-tokens=512", "--use-vllm=false")
    assert says(found["thinking"], "warning", "--max-new-tokens") and says(found["generation"], "warning", "--use-vllm")
    assert found["exit"] == 0 and says(ask_dsrl("--linear-textures=false")["textures"], "warning", "darker")


def test_kernels_that_fail_their_self_check_are_named(h100, ask, monkeypatch, request):
    def cannot_be_built(*_):
        raise RuntimeError("ptxas failed")

    request.addfinalizer(choice.choose_kernels.cache_clear)
    monkeypatch.setattr(machine, "choose_kernels", choice.choose_kernels)
    monkeypatch.setattr(choice, "_fused_kernels", cannot_be_built)
    choice.choose_kernels.cache_clear()
    assert says(ask("grpo_math")["kernels"], "warning", "ptxas failed")


def test_gated_missing_and_unsuitable_models(h100, hub, ask, ask_dsrl):
    hub.repositories[PALIGEMMA] = GATED
    assert says(ask_dsrl()["tokenizer"], "error", PALIGEMMA, "gated", "hf auth login")
    assert says(ask_dsrl("--verifier=Qwen/Qwen3-8B")["verifier"], "error", "text only")
    found = ask("grpo_math", "--model=Qwen/Qwen3-8b-misspelt")
    assert says(found["policy"], "error", "check the name") and says(found["memory"], "skipped")
    del hub.repositories["Qwen/Qwen3-8B"]["model-1.safetensors"]
    assert says(ask("grpo_math")["policy"], "error", "lacks model-1.safetensors")


def test_a_model_on_this_disk_needs_no_network(hub, tmp_path, monkeypatch):
    assert "on this disk" in Model(saved(tmp_path / "tiny", *tiny_text_model())).check()
    assert not hub.requests
    Model("Qwen/Qwen3-8B").check()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="HF_HUB_OFFLINE"):
        Model("Qwen/Qwen3-8B").check()
    [snapshot] = (tmp_path / "hub").glob("*/snapshots/*")
    for index in range(2):
        (snapshot / f"model-{index}.safetensors").write_bytes(b"weights")
    assert "on this disk" in Model("Qwen/Qwen3-8B").check()


def test_the_paper_preset_needs_its_server_and_gemini_has_its_dates(h100, ask, monkeypatch):
    paper = "grpo_math", "--preset=paper", "--retries=0"
    with FakeApi(chat_api(model="Qwen/Qwen3.6-35B-A3B")) as api:
        assert says(ask(*paper, f"--verifier-url={api.url}")["server"], "ok", api.url)
        assert says(ask(*paper, f"--verifier-url={api.url}", "--verifier=other")["server"], "error", "no model 'other'")
    assert says(ask(*paper, f"--verifier-url={api.url}")["server"], "error", "docs/served-judges.md")
    assert "server" not in ask(*paper, "--beta=0")
    monkeypatch.setenv("LLMV_SKIP_CHECKS", "server")
    gemini = ask(*paper, "--verifier=gemini-2.5-flash", "--verifier-url=")
    assert says(gemini["Gemini"], "warning", "2026-10-20", "2027-03-31", "--token-budget")


@pytest.mark.parametrize(("python", "lerobot", "fix"), [(11, "0.4.4", "Python 3.12"), (12, "0.6.1", ".[pi0]")])
def test_a_missing_lerobot_is_named(h100, ask, monkeypatch, python, lerobot, fix):
    monkeypatch.setenv("LLMV_SKIP_CHECKS", "renderer,meshes")
    monkeypatch.setattr(dsrl_checks, "sys", SimpleNamespace(version_info=(3, python)))
    monkeypatch.setattr(dsrl_checks, "version", lambda name: lerobot)
    assert says(ask("dsrl_libero")["lerobot"], "error", fix)


@pytest.mark.slow
def test_software_rendering_beside_a_card_is_named(meshes, shared_ketchup, h100, ask, monkeypatch):
    from llmv_envs.libero import gl

    monkeypatch.setattr(gl, "renderer_name", lambda card: "llvmpipe (LLVM 15.0.6, 256 bits)")
    assert says(ask("dsrl_libero")["renderer"], "warning", "llvmpipe", "NVIDIA_DRIVER_CAPABILITIES")
    found = ask("dsrl_libero", "--device=cpu", "--assets=nowhere")
    assert says(found["renderer"], "ok") and says(found["meshes"], "error", "setup-libero")


@pytest.mark.slow
def test_llmv_runs_the_checks_as_a_command(tmp_path, capfd):
    tiny = saved(tmp_path / "tiny", *tiny_text_model())
    assert (
        llmv(["doctor", "grpo_math", "--preset", "smoke", "--model", tiny, "--output-dir", str(tmp_path / "run")]) == 0
    )
    printed = capfd.readouterr().out
    assert f"ok: policy: {tiny}" in printed and printed.endswith("The run can start.\n")
    assert not (tmp_path / "run").exists()
