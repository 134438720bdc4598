"""`make gpu-check`, on a CPU with tiny shapes and stand-ins. Its figures here mean nothing."""

import os
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from spd.engine.bench import bandwidth, gpu_check
from spd.engine.bench.gpu import correctness, goals, stage_probe, timing
from spd.engine.bench.gpu.shapes import SHAPES
from spd.engine.bench.gpu.timing import LONG_TREE, ONE, PREFILL, TREE, Workload
from spd.engine.bench.random_model import llama_config
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.backends.triton.backend import TritonBackend
from spd.stages.backends.triton.interpreter import Interpreter
from tests import doubles
from tests.processes import forks, run

CPU, TINY = torch.device("cpu"), llama_config(32, 48, 2, 4, 2, 96)
WORKLOAD = Workload(short=3, long=6, prefill=5, batch=2, tokens=1, rounds=1)


@pytest.fixture
def stand_ins(monkeypatch):
    def make_backend(kernels, device, dtype, graphs):
        if kernels == "triton":
            return TritonBackend(Interpreter(), dtype, checked=False)
        return TorchBackend(device, dtype, recorder=doubles.Recording if graphs else None)

    monkeypatch.setattr(stage_probe, "make_backend", make_backend)
    monkeypatch.setattr(correctness, "PROMPT", 6)
    monkeypatch.setattr(correctness, "TOKENS", 5)
    monkeypatch.setattr(correctness, "same_bits", partial(correctness.same_bits, prompts=2))
    monkeypatch.setattr(gpu_check, "CHECKED_LAYERS", 2)
    monkeypatch.setattr(bandwidth, "BYTES", 1 << 20)


def check(shapes=None, seconds=600):
    return gpu_check.GpuCheck(CPU, 1 << 30, shapes or {}, TINY, seconds, WORKLOAD, gpu_check.attempt)


def test_the_checks_pass_with_two_ranks_as_two_machines_and_notice_a_stale_graph(stand_ins, monkeypatch):
    monkeypatch.setattr(correctness, "TOKENS", 64)  # as in the ranks' own processes
    checks = check()
    with forks():
        assert checks.run() == 0
    assert list(checks.verdicts.values()) == ["ok", "skipped", "ok", "ok", "ok", "skipped"]
    monkeypatch.setattr(doubles.Recording, "__call__", lambda recording: recording._output)
    with pytest.raises(AssertionError, match="logits differ"):
        correctness.same_logits(TINY, CPU, ("torch", True), ("torch", False))


def test_every_engine_is_timed_and_a_peer_that_fails_is_only_skipped(stand_ins, monkeypatch, capsys):
    def broken(*_, **__):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(timing, "find_spec", lambda _: True)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=broken))
    checks = check({"llama-8b": TINY})
    assert checks.run(checks=False) == 0
    skipped = [name for name, verdict in checks.verdicts.items() if verdict != "ok"]
    assert skipped == ["llama-8b, kernels=flash", "llama-8b, trees with kernels=flash", "llama-8b, vLLM"]
    shown = capsys.readouterr().out.split("Goals")[1]
    assert "unknown" not in shown and "(transformers, compiled transformers)" in shown
    assert "met      none, auto and any batch" in shown


def test_a_step_is_what_more_tokens_add(monkeypatch):
    clock = [0.0]

    def generate(prompts, tokens, sampled):
        clock[0] += len(prompts[0]) + tokens * len(prompts) * (3 if sampled else 2)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    figures = Workload().time(generate, 96, (ONE, timing.SAMPLED, timing.BATCH, PREFILL))
    assert list(figures.values()) == [2, 3, 128, 2050]


def test_the_goals():
    ours = {ONE: 0.005, TREE: 1.05, LONG_TREE: 1.3, PREFILL: 0.06}
    figures = {"triton": ours, "torch": {ONE: 0.001, PREFILL: 0.05}, "vLLM": {ONE: 0.004, PREFILL: 0.01}}
    lines = goals.judge(figures, Workload(), 15e9, 3.3e12, None)
    assert [line.split()[0] for line in lines] == ["met", "missed", "met", "missed", "met", "unknown"]
    assert [line.split()[-1] for line in lines[:5]] == ["0.91", "1.25", "1.05", "1.30", "1.20"]


def test_a_shape_that_does_not_fit_loses_layers():
    checks = gpu_check.GpuCheck(CPU, 80 << 30, {}, TINY, 1)
    assert [checks._fitted(SHAPES[name])["num_hidden_layers"] for name in ("llama-8b", "llama-70b")] == [32, 32]


def test_a_step_that_crashes_or_hangs_ends_alone():
    assert gpu_check.attempt_apart(partial(os._exit, 3), 100) == ("FAILED", "its process ended with code 3")
    assert gpu_check.attempt_apart(partial(time.sleep, 1000), 0.1) == ("skipped", "out of time")


def test_having_checked_nothing_is_an_error_and_it_needs_no_hydra():
    assert check(seconds=0).run() == 2
    program = "import sys, runpy; sys.modules['hydra'] = sys.modules['omegaconf'] = None; "
    program += "runpy.run_module('spd.engine.bench.gpu_check', run_name='__main__')"
    done = run(sys.executable, "-c", program)
    assert done.code == 2 and "PyTorch sees no GPU" in done.stdout, done.stderr
