"""Graphs, syncs and flash-attn, on the stand-in for CUDA. A few tests also run on a real GPU."""

import sys
from importlib.util import find_spec
from subprocess import CalledProcessError
from types import SimpleNamespace

import pytest
import torch
import triton
from safetensors.torch import load_file

from spd import LLM, InputError, SamplingParams
from spd.speculation.methods.draft import penalties
from spd.speculation.sampling.readback import Readback
from spd.stages.backends.graphs import row_buckets
from spd.stages.backends.torch import attention
from spd.stages.backends.torch.sampler import TorchSampler
from spd.stages.backends.transfers import Downloads
from spd.stages.backends.triton.backend import TritonBackend
from spd.stages.execution import choice
from spd.stages.families import describe_model
from tests import models, test_dflash
from tests.drafters import Oracle, drafter_of, local, scattered
from tests.heads import random_arbitrator, random_flex, random_head, spy_on_logits
from tests.standin import libraries, streams
from tests.standin.ticks import counted_ticks, most

PROMPTS = [models.random_prompt(length, length) for length in (1, 3, 27)]
SETTINGS = SamplingParams(max_tokens=14, logprobs=0)
SMALL = {"max_batch": 3, "max_rows": 8, "max_context": 48, "device": "cuda"}
SMALL |= {"kernels": "triton", "dtype": "float32"}
FLASH = SMALL | {"kernels": "flash", "dtype": "float16"}
pytestmark = pytest.mark.usefixtures("unchecked")


@pytest.fixture(autouse=True)
def one_graph_for_all_row_counts(monkeypatch):
    """Recording graphs is most of these tests' time."""
    for module in ("graphs", "row_runner"):
        monkeypatch.setattr(f"spd.stages.backends.{module}.row_buckets", lambda most: [most])


@pytest.fixture
def flash_calls(cuda, monkeypatch):
    """Installs flash-attn. Gives the list of its calls' keyword arguments."""
    calls = []

    def attend(*arguments, **options):
        calls.append(options)
        return libraries.flash_attn_varlen_func(*arguments, **options)

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=attend))
    return calls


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
@pytest.mark.parametrize(("kernels", "graphs"), [("torch", True), ("triton", True), ("triton", False)])
@pytest.mark.every(2)
def test_two_stages_on_cards(any_cuda, tmp_path, caplog, shape, kernels, graphs):
    model, engine = models.save_model(tmp_path, **shape), SMALL | {"kernels": kernels}
    with local(model, 2, oracle_for(model, shape is WINDOWED), graphs=graphs, **engine) as llm:
        results = llm.generate(PROMPTS, SETTINGS)
    assert_near_reference(model, PROMPTS, results, 1e-3)
    assert sum(result.stats["accepted"] for result in results) > 12
    assert ("has no CUDA graphs" in caplog.text) == (kernels == "torch")


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.every(2)
def test_the_head_replayed_equals_the_head_run_eagerly(cuda, llama, tmp_path, width):
    random_head(llama, tmp_path, [0, 2, 5], layers=2)
    logits = {}
    for replayed in (False, True):
        with local(llama, 2, "spd", head=tmp_path, width=width, graphs=replayed, **SMALL) as llm:
            seen = spy_on_logits(llm)
            with counted_ticks() as ticks:
                llm.generate(PROMPTS[1:], SamplingParams(max_tokens=8))
        logits[replayed] = torch.stack([each[2].cpu() for each in seen])
        assert (most(ticks.driver, "replay") >= 4) == replayed  # the stage, the head, and a choice after each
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
@pytest.mark.every(2)
def test_drafts_in_blocks_replayed_equal_those_run_eagerly(cuda, llama, blurred, tmp_path, method, settings):
    engine = SMALL | settings | {"draft_model": blurred}
    if method == "flexdraft":
        random_flex(llama, tmp_path, layers=2)
        engine = SMALL | settings | {"head": tmp_path, "confidence": 0}
    elif method == "cospec":
        random_arbitrator(llama, blurred, tmp_path)
        engine |= {"head": tmp_path, "threshold": 0.5}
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


@pytest.mark.parametrize(("method", "sampler"), [("auto", "triton"), ("none", "torch")])
@pytest.mark.every(2)
def test_any_mix_of_sampling_settings_is_replayed(cuda, chatty, tmp_path, monkeypatch, method, sampler):
    if sampler == "torch":  # as when Triton's has failed its check
        monkeypatch.setattr(TritonBackend, "sampler", TorchSampler())
    kinds = [
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.9, "logprobs": 3},
        {"temperature": 2, "top_k": 5, "min_p": 0.1},
        {"temperature": 0, "repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": 0.3},
        {"temperature": 1, "min_tokens": 6, "stop_token_ids": list(range(40))},
        {"temperature": 0, "guided_regex": "[a-f]{4}[0-9]{20}"},
        {"temperature": 1, "guided_choice": ["a first choice", "another one"], "presence_penalty": 1, "logprobs": 1},
        {"temperature": 0, "logprobs": 21},  # more than a graph reports
    ]
    settings = [SamplingParams(max_tokens=9 + index, seed=index, **kind) for index, kind in enumerate(kinds)]
    random_head(chatty, tmp_path, [0, 2, 3])
    engine, prompts = SMALL | ({"head": tmp_path, "width": 2} if method == "auto" else {}), [[7]] * len(kinds)
    with local(chatty, 2, method, graphs=False, **engine) as llm:
        expected = llm.generate(prompts, settings)
    with local(chatty, 2, method, **engine) as llm:
        runner, eager = llm.pipeline.driver.chooser.run, []
        runner.compute = lambda *arguments, f=runner.compute: eager.append(arguments[-1].best) or f(*arguments)
        results = llm.generate(prompts[:-1], settings[:-1]) + llm.generate(prompts[-1:], settings[-1:])
    assert set(eager) == {21}
    for result, plain in zip(results, expected, strict=True):
        assert result.token_ids == plain.token_ids
        for ours, theirs in zip(result.logprobs or (), plain.logprobs or (), strict=True):
            assert ours["top"] == [pytest.approx(entry) for entry in theirs["top"]]
            assert ours["logprob"] == pytest.approx(theirs["logprob"])


PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3, "logit_bias": {5: 3, 9: 4}}


@pytest.mark.parametrize(("method", "syncs"), [("draft", 2), ("minedraft", 1)])
@pytest.mark.parametrize("rule", ["seeded", "ratio"])
@pytest.mark.every(2)
def test_a_draft_model_writes_a_block_with_no_sync_between_its_tokens(cuda, llama, method, syncs, rule):
    """The target is its own draft model, so every draft is accepted only if the block counts in its penalties."""
    kinds = [{"temperature": 0.8, "top_p": 0.9}, PENALTIES | {"temperature": 0.3}, PENALTIES | {"min_tokens": 36}]
    settings = [SamplingParams(max_tokens=36, seed=1, **kind) for kind in kinds]
    settings[2].stop_token_ids = [9]
    engine = SMALL | {"draft_model": llama, "width": 5, "rule": rule, "max_rows": 16, "max_batch": 4}
    engine |= {"groups": 2} if method == "minedraft" else {}
    with local(llama, 1, method, **engine) as llm, counted_ticks() as ticks:
        results = llm.generate([[1], [2, 3], [4]], settings)
    assert all(result.stats["accepted"] == 28 for result in results)
    assert most(ticks.driver[3:], "sync") == syncs
    assert (most(ticks.driver, "launch") == 0) == (rule == "seeded")


def test_a_block_too_long_for_the_devices_penalties_is_counted_on_the_host(cuda, llama, monkeypatch):
    monkeypatch.setattr(penalties, "LONGEST", 3)
    with local(llama, 1, "draft", draft_model=llama, width=6, **SMALL) as llm:
        (result,) = llm.generate([[1]], SamplingParams(max_tokens=37, **PENALTIES))
    assert result.stats["accepted"] == 30


def test_a_block_drafter_keeps_to_flash_attentions_contract(flash_calls):
    settings = FLASH | {"head": test_dflash.SAMPLES / "sliding", "width": 3, "max_context": 64, "max_rows": 32}
    with local(test_dflash.TARGET, 1, "dflash", **settings) as llm:
        drafter, seen = drafter_of(llm), []
        drafter._blocks.receive = lambda *found, run=drafter._blocks.receive: seen.append(found[1]) or run(*found)
        llm.generate([test_dflash.PROMPT], SamplingParams(temperature=0, max_tokens=3))
    expected = load_file(test_dflash.SAMPLES / "expected.safetensors")["sliding.19"].softmax(1)
    assert all(abs(expected[depth, token] - chance) < 2e-3 for depth in range(3) for token, chance in seen[0][depth])


def test_flash_attention_calls_keep_to_its_contract(flash_calls, tmp_path):
    model, prompts = models.save_model(tmp_path, **WINDOWED), [*PROMPTS, models.random_prompt(250)]
    with local(model, 2, oracle_for(model, siblings=True), **FLASH | {"max_context": 270, "max_rows": 64}) as llm:
        flash_calls.clear()
        assert_near_reference(model, prompts, llm.generate(prompts, SETTINGS), 0.03)
    assert max(call["block_table"].shape[1] for call in flash_calls) == 2


def test_recurrent_prefill_through_flash_linear_attentions_interface(hybrid):
    with local(hybrid) as llm:
        llm.pipeline.driver.stage.recurrent.fused = libraries.chunk_gated_delta_rule
        prompts = [models.random_prompt(120)]
        assert_near_reference(hybrid, prompts, llm.generate(prompts, SETTINGS), 1e-4)


def test_flash_attention_takes_a_large_packet_in_one_call_for_each_layer(flash_calls, tmp_path):
    model, engine = models.save_model(tmp_path, **WINDOWED), FLASH | {"max_rows": 64, "cache_tokens": 2048}
    with local(model, **engine) as llm:
        flash_calls.clear()
        results = llm.generate(PROMPTS, SamplingParams(max_tokens=2, logprobs=0))
    assert_near_reference(model, PROMPTS, results, 0.03)
    assert [call["cu_seqlens_q"].tolist() for call in flash_calls] == 2 * [[0, 1, 4, 31]] + 2 * [[0, 1, 2, 3]]


def test_the_choice_of_kernels_on_a_gpu(cuda, monkeypatch):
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


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError("Failed to find C compiler. Please specify via CC environment variable."), "find C compiler"),
        (CalledProcessError(1, ["gcc", "driver.c"]), "its C compiler failed"),  # as without Python.h
    ],
)
def test_an_image_that_cannot_build_tritons_launcher_is_told_the_remedy(cuda, monkeypatch, caplog, error, cause):
    def build(_):
        raise error

    spec = describe_model(models.SHAPE | {"model_type": "llama"})
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(build))
    with pytest.raises(InputError, match=rf"{cause}.*install gcc python3-dev"):
        choice.choose_kernels("triton", "cuda", torch.float32, spec)
    assert choice.choose_kernels("auto", "cuda", torch.float32, spec) == "torch"
    assert "much slower" in caplog.text and "install gcc python3-dev" in caplog.text


def test_sdpa_on_a_gpu_is_kept_from_cudnn_and_the_setting_is_put_back(cuda, llama, monkeypatch):
    seen, sdpa = [], attention.F.scaled_dot_product_attention
    with local(llama, **SMALL | {"kernels": "torch"}) as llm:
        monkeypatch.setattr(
            attention.F,
            "scaled_dot_product_attention",
            lambda *a, **k: seen.append(torch.backends.cuda.cudnn_sdp_enabled()) or sdpa(*a, **k),
        )
        llm.generate([[1]], SamplingParams(max_tokens=1))
    assert seen and not any(seen) and torch.backends.cuda.cudnn_sdp_enabled()


def test_graphs_pad_little_where_rows_cost_time():
    assert row_buckets(512) == [1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512]
    assert row_buckets(300) == [1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 300]


@pytest.mark.parametrize("engine", [{"width": 1}, {"width": 1, "rule": "ratio"}, {"width": 4, "passes": 0}], ids=str)
def test_a_tick_reads_from_the_device_at_most_once(cuda, llama, tmp_path, engine):
    random_head(llama, tmp_path, [0, 2, 5])
    settings = SamplingParams(max_tokens=9, temperature=0.8, top_p=0.9, presence_penalty=1.0, logprobs=2)
    with local(llama, 3, "spd", head=tmp_path, **SMALL | engine) as llm, counted_ticks() as ticks:
        llm.generate(PROMPTS, settings)
    assert (most(ticks.driver, "sync"), most(ticks.workers, "sync")) == (1, 0)
    assert most(ticks.driver + ticks.workers, "pageable upload") == 0 < most(ticks.workers, "upload")


@pytest.mark.parametrize("method", ["none", "auto", "draft"])
@pytest.mark.every(3)
def test_a_closed_engine_gives_back_its_memory_and_the_callers_card(cuda, llama, blurred, tmp_path, method):
    random_head(llama, tmp_path, [0, 2, 5])
    engine = SMALL | {"none": {}, "auto": {"head": tmp_path}, "draft": {"draft_model": blurred}}[method]
    with local(llama, 2, method, **engine) as llm:
        results = llm.generate(PROMPTS, SETTINGS)
        assert torch.cuda.current_device() == 1 and all(card.reserved > 50_000 for card in cuda)
    assert torch.cuda.current_device() == 0 and results
    assert [card.reserved for card in cuda] == [0, 0]


def test_results_reach_their_receivers_with_one_sync_although_their_buffer_is_reused(cuda):
    readback, downloads, got = Readback(), Downloads(), []
    buffer = torch.zeros(2, device="cuda")
    for _ in range(3):
        readback.download(downloads, buffer.add_(1), lambda values: got.append(values.tolist()))
    assert (got, streams.counts()["sync"]) == ([], 0)
    for _ in range(2):
        readback.fetch()
        assert (got, streams.counts()["sync"]) == ([[1, 1], [2, 2], [3, 3]], 1)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_the_head_and_sampling_on_a_gpu_match_the_cpu(any_cuda, llama, tmp_path, kernels):
    random_head(llama, tmp_path, [0, 2, 5])
    results = []
    for engine in ({"device": "cpu", "kernels": "torch"}, {"kernels": kernels}):
        with local(llama, 2, "spd", head=tmp_path, width=1, **SMALL | engine) as llm:
            results.append(llm.generate(PROMPTS, SamplingParams(max_tokens=14, temperature=1.0, top_p=0.9, seed=1)))
    assert results[0] == results[1]


@pytest.mark.gpu
@pytest.mark.skipif(find_spec("flash_attn") is None, reason="needs flash-attn")
def test_real_flash_attention(tmp_path):
    model = models.save_model(tmp_path, **WINDOWED)
    with local(model, 2, oracle_for(model, siblings=True), **FLASH) as llm:
        assert_near_reference(model, PROMPTS, llm.generate(PROMPTS, SETTINGS), 0.03)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl(llama):
    with LLM(llama, 2, speculation=oracle_for(llama, siblings=True), **SMALL) as llm:
        assert_near_reference(llama, PROMPTS, llm.generate(PROMPTS, SETTINGS), 1e-3)
