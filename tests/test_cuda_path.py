"""Graphs, padded buckets and flash-attn: on a CPU against stand-ins, and on a GPU where there is one."""

import sys
from collections import Counter
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from spd import LLM, InputError, SamplingParams
from spd.engine.planning import memory
from spd.engine.runtime import rank as assembly
from spd.speculation.readback import Readback
from spd.stages.backends import choice
from spd.stages.backends.graphs import row_buckets
from spd.stages.backends.torch import attention
from spd.stages.backends.torch.backend import TorchBackend
from spd.stages.backends.torch.flash import FLASH_BLOCK_SIZE
from spd.stages.families import describe_model
from tests import doubles, models
from tests.drafters import Oracle, local, scattered
from tests.heads import random_arbitrator, random_flex, random_head, spy_on_logits

PROMPTS = [models.random_prompt(length, length) for length in (1, 3, 27)]
SETTINGS = SamplingParams(max_tokens=14, logprobs=0)
SMALL = {"max_batch": 3, "max_rows": 8, "max_context": 48, "kernels": "torch"}


def use_backend(monkeypatch, flash=False):
    """Returns the list of graphs that get recorded."""
    recordings = []

    def record(function):
        recordings.append(doubles.Recording(function))
        return recordings[-1]

    monkeypatch.setattr(
        assembly,
        "make_backend",
        lambda _, device, dtype, on: TorchBackend(device, dtype, flash, record if on else None),
    )
    monkeypatch.setattr(attention, "SHORTEST_CONTEXT", 32)
    if flash:
        monkeypatch.setitem(
            sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=doubles.flash_attn_varlen_func)
        )
        monkeypatch.setattr(memory, "block_size", lambda _: FLASH_BLOCK_SIZE)
    return recordings


def assert_near_reference(model, prompts, results, tolerance):
    for prompt, result in zip(prompts, results, strict=True):
        expected = models.reference_logits(model, prompt, result.token_ids).log_softmax(1)
        chosen = expected.gather(1, torch.tensor(result.token_ids)[:, None])[:, 0]
        assert [entry["logprob"] for entry in result.logprobs] == pytest.approx(chosen.tolist(), abs=tolerance)
        assert (expected.amax(1) - chosen).max() <= 2 * tolerance


def oracle_for(model, siblings):
    answers = {tuple(prompt): models.greedy(model, tuple(prompt), 14) for prompt in PROMPTS}
    return Oracle(answers=answers, place=scattered, width=3, siblings=siblings)


WINDOWED = {"model_type": "mistral", "sliding_window": 8, "num_hidden_layers": 2}
HYBRID_MOE = {
    "model_type": "qwen3_5_moe_text",
    **models.HYBRID,
    **models.EXPERTS,
    "shared_expert_intermediate_size": 16,
}


@pytest.mark.parametrize("shape", [WINDOWED, HYBRID_MOE], ids=["trees", "recurrent"])
def test_stages_replayed_from_fixed_buffers(tmp_path, monkeypatch, shape):
    model, recordings = models.save_model(tmp_path, **shape), use_backend(monkeypatch)
    with local(model, 2, oracle_for(model, siblings=shape is WINDOWED), **SMALL) as llm:
        results = llm.generate(PROMPTS, SETTINGS)
    assert_near_reference(model, PROMPTS, results, 1e-4)
    assert sum(result.stats["accepted"] for result in results) > 12
    assert sum(recording.replays > 0 for recording in recordings) >= 6


@pytest.mark.parametrize("width", [1, 3])
def test_the_head_replayed_equals_the_head_run_eagerly(llama, tmp_path, monkeypatch, width):
    random_head(llama, tmp_path, [0, 2, 5], layers=2)
    use_backend(monkeypatch)
    logits = {}
    for replayed in (False, True):
        with local(llama, 2, "spd", head=tmp_path, width=width, graphs=replayed, **SMALL) as llm:
            seen = spy_on_logits(llm)
            llm.generate(PROMPTS[1:], SamplingParams(max_tokens=8))
            replays = sum(graph.replays for graph in llm.pipeline.driver.drafter.head.runner.graphs.values())
        logits[replayed] = torch.stack([each[2] for each in seen])
        assert (replays > 5) == replayed
    torch.testing.assert_close(logits[True], logits[False])


def spy_on_downloads(llm):
    """Returns a list that gains all that the engine reads from the device."""
    downloads, seen = llm.pipeline.driver.target.backend.downloads, []
    downloads.start = lambda tensor, start=downloads.start: seen.append(start(tensor)) or seen[-1]
    return seen


@pytest.mark.parametrize(
    ("method", "settings"),
    [("flexdraft", {"parallel_batch": 0}), ("flexdraft", {"parallel_batch": 2}), ("cospec", {}), ("minedraft", {})],
    ids=str,
)
def test_drafts_in_blocks_replayed_equal_those_run_eagerly(llama, blurred, tmp_path, monkeypatch, method, settings):
    engine = SMALL | settings | {"draft_model": blurred}
    if method == "flexdraft":
        random_flex(llama, tmp_path, layers=2)
        engine = SMALL | settings | {"head": tmp_path, "confidence": 0}
    elif method == "cospec":
        random_arbitrator(llama, blurred, tmp_path)
        engine |= {"head": tmp_path, "threshold": 0.5}
    use_backend(monkeypatch)
    runs = []
    for replayed in (False, True):
        with local(llama, 1, method, graphs=replayed, **engine | {"max_rows": 16}) as llm:
            seen, eager = spy_on_downloads(llm), []
            for each in llm.pipeline.driver.target.backend.computations:
                each.compute = lambda *arguments, f=each.compute, calls=eager: calls.append(f) or f(*arguments)
            settings = [SamplingParams(max_tokens=10, temperature=t, seed=1) for t in (0, 1)]
            runs.append((llm.generate([[4], [5]], settings), seen))
        assert bool(eager) != replayed
    (expected, exact), (results, padded) = runs
    assert results == expected and len(exact) > 12
    for ours, theirs in zip(padded, exact, strict=True):
        assert ours[tuple(map(slice, theirs.shape))] == pytest.approx(theirs, abs=1e-9)


@pytest.mark.parametrize("method", ["none", "auto"])
def test_any_mix_of_sampling_settings_is_replayed(llama, tmp_path, monkeypatch, method):
    kinds = [
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.9, "logprobs": 3},
        {"temperature": 2, "top_k": 5, "min_p": 0.1},
        {"temperature": 0, "repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": 0.3},
        {"temperature": 1, "min_tokens": 6, "stop_token_ids": list(range(40))},
        {"temperature": 0, "logprobs": 21},  # more than a graph reports
    ]
    settings = [SamplingParams(max_tokens=9 + index, seed=index, **kind) for index, kind in enumerate(kinds)]
    random_head(llama, tmp_path, [0, 2, 5])
    engine = SMALL | ({"head": tmp_path, "width": 2} if method == "auto" else {})
    use_backend(monkeypatch)
    with local(llama, 2, method, graphs=False, **engine) as llm:
        expected = llm.generate([[7]] * len(kinds), settings)
    with local(llama, 2, method, **engine) as llm:
        results = llm.generate([[7]] * len(kinds), settings)
        used = {variant for (_, variant), graph in llm.pipeline.driver.chooser.run.graphs.items() if graph.replays}
    assert len(used) >= 2 and any(variant.penalised for variant in used)
    for result, plain in zip(results, expected, strict=True):
        assert (result.token_ids, result.stats) == (plain.token_ids, plain.stats)
        for ours, theirs in zip(result.logprobs or (), plain.logprobs or (), strict=True):
            assert ours["top"] == [pytest.approx(entry) for entry in theirs["top"]]
            assert ours["logprob"] == pytest.approx(theirs["logprob"])


@pytest.mark.parametrize(("method", "most"), [("draft", 2), ("minedraft", 1)])
@pytest.mark.parametrize("rule", ["seeded", "ratio"])
def test_a_draft_model_writes_a_block_with_no_sync_between_its_tokens(llama, monkeypatch, method, most, rule):
    with local(llama, 1, method, draft_model=llama, width=6, rule=rule) as llm:
        reads = doubles.spy_on_host_reads(llm, monkeypatch)
        results = llm.generate(PROMPTS[:2], SamplingParams(max_tokens=37, temperature=0.8, top_p=0.9))
        monkeypatch.undo()
    assert all(result.stats["accepted"] == 30 for result in results)
    assert max(Counter(tick for tick in reads if tick > 2).values()) == most


@pytest.mark.parametrize("replayed", [False, True])
def test_flash_attention_calls_keep_to_its_contract(tmp_path, monkeypatch, replayed):
    model, calls, double = models.save_model(tmp_path, **WINDOWED), [], doubles.flash_attn_varlen_func
    monkeypatch.setattr(
        doubles, "flash_attn_varlen_func", lambda *a, **k: calls.append(k["max_seqlen_q"]) or double(*a, **k)
    )
    use_backend(monkeypatch, flash=True)
    prompts, engine = (
        [*PROMPTS, models.random_prompt(250)],
        SMALL | {"max_context": 270, "max_rows": 4 if replayed else 64},
    )
    monkeypatch.setattr(attention, "SHORTEST_CONTEXT", 512)
    with local(model, 2, oracle_for(model, siblings=True), dtype="float16", graphs=replayed, **engine) as llm:
        assert_near_reference(model, prompts, llm.generate(prompts, SETTINGS), 0.03)
    assert calls and (max(calls) == 1) == replayed


def test_recurrent_prefill_through_flash_linear_attentions_interface(hybrid):
    with local(hybrid) as llm:
        llm.pipeline.driver.stage.recurrent.fused = doubles.chunk_gated_delta_rule
        prompts = [models.random_prompt(120)]
        assert_near_reference(hybrid, prompts, llm.generate(prompts, SETTINGS), 1e-4)


def test_flash_attention_takes_a_large_packet_in_one_call_for_each_layer(tmp_path, monkeypatch):
    model, calls, double = models.save_model(tmp_path, **WINDOWED), [], doubles.flash_attn_varlen_func
    monkeypatch.setattr(
        doubles, "flash_attn_varlen_func", lambda *a, **k: calls.append(k["cu_seqlens_q"].tolist()) or double(*a, **k)
    )
    use_backend(monkeypatch, flash=True)
    with local(model, dtype="float16", graphs=False, **SMALL | {"max_rows": 64, "cache_tokens": 2048}) as llm:
        results = llm.generate(PROMPTS, SamplingParams(max_tokens=2, logprobs=0))
    assert_near_reference(model, PROMPTS, results, 0.03)
    assert calls == 2 * [[0, 1, 4, 31]] + 2 * [[0, 1, 2, 3]]


def test_the_choice_of_kernels_on_a_gpu(monkeypatch):
    spec = describe_model(models.SHAPE | {"model_type": "llama"})

    def choose(wanted, capability, dtype=torch.bfloat16):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        return choice.choose_kernels(wanted, "cuda", dtype, spec)

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=None))
    assert [choose("auto", (9, 0)), choose("auto", (7, 5)), choose("flash", (8, 0))] == ["triton", "torch", "flash"]
    assert choose("auto", (9, 0), torch.float64) == "torch"
    with pytest.raises(InputError, match="Ampere or newer"):
        choose("triton", (7, 5))
    monkeypatch.setattr(choice, "find_spec", lambda _: None)
    assert choose("auto", (9, 0)) == "flash"
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(cute=None))  # as flash-attn 4 installs it
    assert choose("auto", (9, 0)) == "torch"
    with pytest.raises(InputError, match="flash-attn 2 is not installed"):
        choose("flash", (9, 0))


def test_sdpa_on_a_gpu_is_kept_from_cudnn_and_the_setting_is_put_back(llama, monkeypatch):
    seen, sdpa = [], attention.F.scaled_dot_product_attention
    with local(llama, kernels="torch") as llm, monkeypatch.context() as patched:
        patched.setattr(torch.Tensor, "is_cuda", True, raising=False)
        patched.setattr(
            attention.F,
            "scaled_dot_product_attention",
            lambda *a: seen.append(torch.backends.cuda.cudnn_sdp_enabled()) or sdpa(*a),
        )
        llm.generate([[1]], SamplingParams(max_tokens=1))
    assert seen == [False] * 5 and torch.backends.cuda.cudnn_sdp_enabled()


def test_graphs_pad_little_where_rows_cost_time():
    assert row_buckets(512) == [1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512]
    assert row_buckets(300) == [1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 300]


@pytest.mark.parametrize("engine", [{"width": 1}, {"width": 1, "rule": "ratio"}, {"width": 4, "passes": 0}], ids=str)
def test_a_tick_reads_from_the_device_at_most_once(llama, tmp_path, monkeypatch, engine):
    random_head(llama, tmp_path, [0, 2, 5])
    with local(llama, 3, "spd", head=tmp_path, **engine) as llm:
        reads = doubles.spy_on_host_reads(llm, monkeypatch)
        llm.generate(
            PROMPTS, SamplingParams(max_tokens=9, temperature=0.8, top_p=0.9, presence_penalty=1.0, logprobs=2)
        )
        monkeypatch.undo()
    assert len(reads) == len(set(reads)) > 9


def test_readback_restores_shapes():
    readback, got = Readback(), []
    for tensor in (torch.tensor([[248_319, 2], [3, 4]]), torch.tensor([0.5], dtype=torch.bfloat16)):
        readback.later(tensor, got.append)
    readback.fetch()
    assert got == [[[248_319, 2], [3, 4]], [0.5]]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [WINDOWED, HYBRID_MOE], ids=["trees", "recurrent"])
@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_on_a_gpu(tmp_path, shape, replayed, kernels, caplog):
    model = models.save_model(tmp_path, **shape)
    with local(
        model,
        2,
        oracle_for(model, shape is WINDOWED),
        device="cuda",
        dtype="float32",
        graphs=replayed,
        **SMALL | {"kernels": kernels},
    ) as llm:
        assert_near_reference(model, PROMPTS, llm.generate(PROMPTS, SETTINGS), 1e-3)
    assert "failed its check" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_the_head_and_sampling_on_a_gpu_match_the_cpu(llama, tmp_path, kernels):
    random_head(llama, tmp_path, [0, 2, 5])
    results = []
    for engine in ({}, {"device": "cuda", "kernels": kernels, "dtype": "float64" if kernels == "torch" else "float32"}):
        with local(llama, 2, "spd", head=tmp_path, width=1, **SMALL | engine) as llm:
            results.append(llm.generate(PROMPTS, SamplingParams(max_tokens=14, temperature=1.0, top_p=0.9, seed=1)))
    assert results[0] == results[1]


@pytest.mark.gpu
@pytest.mark.skipif(find_spec("flash_attn") is None, reason="needs flash-attn")
def test_real_flash_attention(tmp_path):
    model, engine = models.save_model(tmp_path, **WINDOWED), SMALL | {"kernels": "flash", "dtype": "float16"}
    with local(model, 2, oracle_for(model, siblings=True), device="cuda", **engine) as llm:
        assert_near_reference(model, PROMPTS, llm.generate(PROMPTS, SETTINGS), 0.03)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl(llama):
    with LLM(llama, 2, speculation=oracle_for(llama, siblings=True), device="cuda", dtype="float32", **SMALL) as llm:
        assert_near_reference(llama, PROMPTS, llm.generate(PROMPTS, SETTINGS), 1e-3)
