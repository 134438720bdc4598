"""What a trainer needs: new weights in place, the cards' memory, aborts, and logprobs in a stream."""

import asyncio
import json
import re
import runpy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from spd import LLM, AsyncLLM, InputError, SamplingParams
from tests import models
from tests.drafters import local
from tests.processes import ROOT, run, torchrun
from tests.test_cuda_path import HYBRID_MOE, SMALL, one_graph_for_all_row_counts  # noqa: F401

PROMPTS = [models.random_prompt(length, length) for length in (3, 33)]
SETTINGS = SamplingParams(max_tokens=6, logprobs=0)
SHAPES = {
    "llama": {},
    "tied": {"model_type": "qwen3", "tie_word_embeddings": True},
    "hybrid experts": HYBRID_MOE,
    "gemma": {"model_type": "gemma3_text", "sliding_window": 8, "query_pre_attn_scalar": 5},
    "gpt-oss": {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
}


def pair(folder, **shape):
    return [models.save_model(folder / name, seed=seed, **shape) for seed, name in enumerate(("old", "new"))]


def tensors(model):
    return load_file(f"{model}/model.safetensors")


class Near(list):
    def __eq__(self, other):
        return list(self) == pytest.approx(list(other), abs=2e-5)


def outcome(llm):
    """Recurrent layers round by the batch, so logprobs are equal only nearly."""
    results = llm.generate(PROMPTS, SETTINGS)
    return [(result.token_ids, Near(entry["logprob"] for entry in result.logprobs)) for result in results]


def fresh(model, **settings):
    with local(model, **settings) as llm:
        return outcome(llm)


@pytest.mark.parametrize(("stages", "quantization"), [(1, None), (2, "int4"), (3, None)])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.every(2)
def test_an_update_gives_a_fresh_engines_logits(tmp_path, shape, stages, quantization):
    old, new = pair(tmp_path, **SHAPES[shape])
    settings = {"dtype": "float32", "quantization": quantization, "stages": stages, "speculation": "lookup", "width": 4}
    with local(old, **settings) as llm:
        before = outcome(llm)
        llm.update_weights(new)
        assert outcome(llm) == fresh(new, **settings) != before
        llm.update_weights(models.reference(old, torch.float32).named_parameters())
        assert outcome(llm) == before


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.every(2)
def test_tensors_may_come_a_few_at_a_time(tmp_path, shape, dtype):
    old, new = pair(tmp_path, **SHAPES[shape])
    mixed, given = shutil.copytree(old, tmp_path / "mixed"), list(tensors(new).items())
    save_file(tensors(old) | dict(given[::3] + given[1::3]), mixed / "model.safetensors")
    with local(old, 2, dtype=dtype) as llm:
        llm.update_weights(given[::3])
        llm.update_weights(dict(given[1::3]))
        assert outcome(llm) == fresh(mixed, stages=2, dtype=dtype)


def test_a_failed_update_leaves_the_old_weights(tmp_path):
    old, new = pair(tmp_path)
    good, last = tensors(new), "model.layers.4.mlp.down_proj.weight"
    torn, diverged = (shutil.copytree(new, tmp_path / name) for name in ("torn", "diverged"))
    save_file({name: each for name, each in good.items() if "layers.0.mlp.up" not in name}, torn / "model.safetensors")
    save_file(good | {last: good[last] / 0}, diverged / "model.safetensors")
    failures = [
        (good | {last: good[last].T}, "has the shape"),
        (good | {last: good[last] * torch.nan}, "NaN"),
        (good | {last: good[last] * 1e9}, "not finite in torch.float16"),
        ({f"module.{name}": each for name, each in good.items()}, "no tensor module.*Did you mean"),
        (good | {last: good[last].int()}, "no scales"),
        (iter(()), "no tensors"),
        (good.values(), "pairs"),
        (torn, "lacks the tensor"),
        (diverged, "not finite"),
        (models.save_model(tmp_path / "other", rms_norm_eps=0.1), "differs in eps"),
        (tmp_path / "nowhere", "not a folder"),
    ]
    with local(old, 2, dtype="float16") as llm:
        before = outcome(llm)
        for source, message in failures:
            with pytest.raises(InputError, match=message):
                llm.update_weights(source)
        llm.update_weights({"model.norm.weight": tensors(old)["model.norm.weight"]})
        assert outcome(llm) == before


def test_an_update_waits_for_no_stream(chatty):
    with local(chatty, 2) as llm:
        stream = llm.stream("Go", SamplingParams(max_tokens=50, ignore_eos=True))
        next(stream)
        with pytest.raises(InputError, match="still running"):
            llm.update_weights(chatty)
        stream.close()
        llm.update_weights(chatty)


def test_ranks_that_are_processes_are_updated(tmp_path):
    old, new = pair(tmp_path)
    with LLM(old, 3, speculation="none", device="cpu", threads=1) as llm:
        llm.update_weights(tensors(new))
        assert all(models.is_greedy(new, x, tokens) for x, (tokens, _) in zip(PROMPTS, outcome(llm), strict=True))


SCRIPT = """
import json, os, sys
from safetensors.torch import load_file
from spd import LLM, InputError, SamplingParams

weights, rank = load_file(sys.argv[2] + "/model.safetensors"), os.environ["RANK"]
with LLM(sys.argv[1], speculation="none", device="cpu") as llm:
    errors = []
    for source in ({} if rank == "0" else weights, dict(list(weights.items())[int(rank):])):
        try:
            llm.update_weights(source)
        except InputError as error:
            errors.append(str(error))
    llm.sleep()
    llm.update_weights(weights.items())
    llm.wake_up()
    (result,) = llm.generate([[1, 2, 3]], SamplingParams(max_tokens=8))
with open(sys.argv[3] + rank, "w") as file:
    json.dump([result.token_ids, errors], file)
"""


def test_under_torchrun_each_rank_gives_its_own_tensors(tmp_path):
    old, new = pair(tmp_path)
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = run(*torchrun(2, script=script), old, new, tmp_path / "out")
    assert done.code == 0, done.stderr
    for rank in range(2):
        tokens, (empty, different) = json.loads((tmp_path / f"out{rank}").read_text())
        assert models.is_greedy(new, [1, 2, 3], tokens) and "no tensors" in empty and "different" in different


@pytest.mark.parametrize(("shape", "quantization"), [("llama", None), ("hybrid experts", "int8")])
@pytest.mark.usefixtures("unchecked")
@pytest.mark.every(2)
def test_cards_keep_their_graphs_through_an_update_and_are_freed_by_sleep(any_cuda, tmp_path, shape, quantization):
    old, new = pair(tmp_path, **{"num_hidden_layers": 2} | SHAPES[shape])
    settings = SMALL | {"stages": 2, "quantization": quantization, "cache_tokens": 4096}
    expected = fresh(new, **settings)
    with local(old, **settings) as llm:
        before, graphs = outcome(llm), dict(llm.pipeline.driver.stage.runner.graphs)
        llm.update_weights(new)
        assert outcome(llm) == expected and graphs and llm.pipeline.driver.stage.runner.graphs == graphs
        awake = torch.cuda.memory_allocated(0)
        llm.sleep()
        assert torch.cuda.memory_allocated(0) < awake / 8
        llm.update_weights(tensors(old))
        llm.wake_up(["weights"])
        with pytest.raises(InputError, match="asleep"):
            outcome(llm)
        llm.wake_up(["kv_cache"])
        assert outcome(llm) == before and llm.pipeline.driver.stage.runner.graphs


@pytest.mark.usefixtures("unchecked")
def test_waking_on_a_full_card_can_be_tried_again(cuda, tmp_path):
    model = models.save_model(tmp_path, num_hidden_layers=2)
    with local(model, 2, **SMALL, cache_tokens=4096) as llm:
        before = outcome(llm)
        llm.sleep()
        total, cuda[0].total = cuda[0].total, cuda[0].reserved + 100_000
        with pytest.raises(InputError, match="still asleep"):
            llm.wake_up()
        cuda[0].total = total
        llm.wake_up()
        assert outcome(llm) == before


def test_a_stream_carries_tokens_and_logprobs(chatty):
    sampling = SamplingParams(1.0, seed=1, max_tokens=40, logprobs=2)
    with local(chatty, 2, "lookup", width=4, dtype="float32") as llm:
        (whole,), pieces = llm.generate("Go", sampling), list(llm.stream("Go", sampling))
        assert llm.get_tokenizer().decode(whole.token_ids, skip_special_tokens=True) == whole.text == "".join(pieces)
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [entry for piece in pieces for entry in piece.logprobs] == whole.logprobs


def test_an_aborted_call_returns_what_it_has(chatty):
    endless = SamplingParams(ignore_eos=True, logprobs=0)

    async def main(llm):
        early, late = (asyncio.create_task(llm.generate("Go", endless, request_id=name)) for name in ("early", "late"))
        await asyncio.sleep(0)
        await llm.abort(["early", "unknown"])
        with pytest.raises(InputError, match="in use"):
            await llm.generate("Go", request_id="late")
        (other,) = await llm.generate("Go", SamplingParams(max_tokens=20, ignore_eos=True))
        await llm.abort("late")
        async for _ in llm.stream("Go", endless, request_id=7):
            await llm.abort(7)
        return other, *await early, *await late

    with AsyncLLM(chatty, 2, speculation="none", transport="local", device="cpu", max_context=1 << 16) as llm:
        other, early, late = asyncio.run(main(llm))
    assert (other.finish_reason, early.finish_reason, late.finish_reason) == ("length", "abort", "abort")
    assert late.token_ids and late.token_ids[:20] == other.token_ids[: len(late.token_ids)]
    assert len(late.logprobs) == len(late.token_ids)


def test_the_grpo_example_samples_from_the_weights_that_it_trains(chatty, capsys, monkeypatch):
    main = runpy.run_path(str(ROOT / "examples/grpo.py"))["main"]
    for name, value in {"LEARNING_RATE": 0.02, "PROMPTS": 2, "reward": lambda text, *_: float(len(text))}.items():
        monkeypatch.setitem(main.__globals__, name, value)
    main(chatty, "3")
    gaps = list(map(float, re.findall(r"differ by (\S+)", capsys.readouterr().out)))
    assert len(gaps) == 3 and max(gaps) < 1e-3
