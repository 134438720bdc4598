"""Sizing the cache from a rehearsal, as on a GPU. Here the tensors that are alive stand in for the allocator."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from spd import InputError, SamplingParams
from spd.configs.schema import CacheConfig, Config, PipelineConfig
from spd.engine.planning import memory
from spd.engine.runtime import rehearsal
from spd.engine.tasks.doctor import doctor
from tests import models
from tests.drafters import Oracle, local, scattered
from tests.heads import random_arbitrator, random_flex, random_head
from tests.processes import ROOT, run, torchrun
from tests.test_cuda_path import use_backend

PER_BLOCK = 5 * 2 * 2 * 8 * 4 * 16  # the tiny Llama's, in float32
ENGINE = {"kernels": "torch", "dtype": "float32", "max_batch": 4, "max_rows": 16, "max_context": 96}


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made inside it held at once."""

    def __init__(self):
        super().__init__()
        self.most, self._alive = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given, made = (
            {x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor)}
            for tree in ((args, kwargs), result)
        )
        self._alive.update({storage: storage.nbytes() for storage in made - given})
        self.most = max(self.most, sum(self._alive.values()))
        return result


def measure(monkeypatch, free, peak=None):
    """Makes CPU ranks measure. Returns the list of their peaks."""
    peaks = []

    def peak_memory(_, work):
        with Peak() as found:
            work()
        peaks.append(peak or found.most)
        return peaks[-1]

    monkeypatch.setattr(rehearsal, "MEASURED_DEVICES", ("cpu",))
    monkeypatch.setattr(rehearsal, "peak_memory", peak_memory)
    monkeypatch.setattr(rehearsal, "unreserved_memory", lambda _: memory.MARGIN + free)
    return peaks


def test_the_cache_gets_what_the_peaks_leave_and_graphs_follow_it(llama, monkeypatch, caplog):
    measure(monkeypatch, free=2 * 1000 + 9 * PER_BLOCK - 1, peak=1000)  # two ranks share the device
    recordings, prompt = use_backend(monkeypatch), models.random_prompt(40)
    answer = models.greedy(llama, tuple(prompt), 20)
    oracle = Oracle(answers={tuple(prompt): answer}, place=scattered, width=3, siblings=True)
    with local(llama, 2, oracle, **ENGINE) as llm:
        size, entries = llm.pipeline.size, llm.pipeline.driver.stage.cache.entries
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=20))
    assert (size.blocks, size.spare_blocks, size.context, entries.shape[2]) == (8, 3, 64, 8 * 16)
    assert caplog.text.count("The cache holds 64 tokens") == 1
    assert result.token_ids == answer and result.stats["accepted"] > 8
    first, again = recordings[: len(recordings) // 2], recordings[len(recordings) // 2 :]
    assert not any(each.replays for each in first) and any(each.replays for each in again)


def test_settings_that_the_measurement_overrules_are_not_ignored(llama, monkeypatch, caplog):
    measure(monkeypatch, free=int(2e9) + 5 * PER_BLOCK, peak=int(2e9))
    with pytest.raises(InputError, match=r"room for 64 tokens. The largest packet needs 2.0 GB. Lower max_rows"):
        local(llama, cache_tokens=80, **ENGINE)
    with local(llama, cache_tokens=32, **ENGINE) as llm:
        assert llm.pipeline.size.blocks == 3
    assert "memory_fraction" not in caplog.text
    with local(llama, memory_fraction=0.9, **ENGINE):
        assert "smaller than cache.memory_fraction asks: 64 tokens" in caplog.text


@pytest.mark.parametrize("method", ["none", "auto", "ratio", "hybrid", "flexdraft", "cospec"])
def test_no_job_needs_more_than_the_rehearsal(llama, blurred, hybrid, tmp_path, monkeypatch, method):
    makers = {
        "auto": lambda: random_head(llama, tmp_path, [0, 2, 5]),
        "flexdraft": lambda: random_flex(llama, tmp_path),
    }
    makers.get(method, lambda: method == "cospec" and random_arbitrator(llama, blurred, tmp_path))()
    speculation, settings = {
        "none": ("none", {}),
        "auto": ("auto", {"head": tmp_path, "width": 4}),
        "ratio": ("draft", {"draft_model": blurred, "rule": "ratio"}),
        "hybrid": ("lookup", {"width": 4}),
        "flexdraft": ("flexdraft", {"head": tmp_path, "parallel_batch": 4}),
        "cospec": ("cospec", {"head": tmp_path, "draft_model": blurred}),
    }[method]
    peaks = measure(monkeypatch, free=1 << 30)
    prompts = [[1, 2, 3] * length for length in (29, 1, 10, 20, 4)]
    sampling = SamplingParams(max_tokens=9, temperature=0.5, top_p=0.9, presence_penalty=0.1, logprobs=20, seed=0)
    with local(hybrid if method == "hybrid" else llama, 1, speculation, **ENGINE | settings) as llm, Peak() as job:
        llm.generate(prompts, sampling)
    assert job.most <= peaks[0] < 5 * job.most


def test_ranks_in_processes_agree_on_the_measured_size(llama, tmp_path):
    done = run(*torchrun(2, script=ROOT / "tests/programs/measured.py"), llama, 7 * PER_BLOCK, tmp_path)
    assert done.code == 0, done.stderr
    expected = f"7 {models.greedy(llama, (1, 2, 3), 40)}"
    assert [(tmp_path / f"{rank}.txt").read_text() for rank in range(2)] == [expected] * 2


def test_doctor_counts_only_the_tokens_that_requests_can_have(llama, capsys):
    pipeline, cache = PipelineConfig(stages=2), CacheConfig(tokens=32)
    assert doctor(Config(task="doctor", model=llama, device="cpu", pipeline=pipeline, cache=cache)) == 0
    assert "a cache of 32 tokens" in capsys.readouterr().out
