"""A failure, a NaN, an outage or a misleading config never passes for a good answer."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from spd import GenerationError, InputError, RankFailure, SamplingParams
from spd.comm.distributed import NcclTransport
from spd.configs.schema import PipelineConfig
from spd.engine.core.worker import Worker
from spd.engine.requests.prompts import request_maker
from spd.stages.families import describe_model
from spd.stages.loading.source import Source
from tests import models
from tests.drafters import local
from tests.heads import random_arbitrator
from tests.processes import read_lines
from tests.test_cuda_path import HYBRID_MOE, SMALL
from tests.test_jobs import job  # noqa: F401 - a fixture

POISON = 9  # the token whose embedding is NaN


def edited(model, folder, change):
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def poisoned(model, folder):
    return edited(model, folder, lambda tensors: tensors["model.embed_tokens.weight"][POISON].fill_(torch.nan))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("packets", [4, 5, 6, 7])
def test_nothing_that_follows_a_failed_transfer_is_saved(job, monkeypatch, packets):  # noqa: F811
    run, count = Worker._run, iter(range(packets, -99, -1))
    monkeypatch.setattr(Worker, "_run", lambda worker, packet: run(worker, packet) if next(count) else 1 / 0)
    lines = [{"prompt_token_ids": [index], "max_tokens": 2} for index in range(8)]
    with pytest.raises(RankFailure, match="ZeroDivisionError"):
        job(lines, pipeline=PipelineConfig(2, transport="local"), max_batch=1)
    saved = read_lines(job.output)
    assert len(saved) == packets // 2
    assert all(models.is_greedy(job.model, [line["id"] - 1], line["token_ids"]) for line in saved)


def test_nccl_asks_the_store_before_an_answer_counts():
    transport, failure = NcclTransport.__new__(NcclTransport), {}
    transport._tensors, transport._store = object(), failure
    transport.check(thorough=True)
    failure["failure"] = "posted by a worker, which has then aborted"
    transport.check()
    with pytest.raises(RankFailure):
        transport.check(thorough=True)
    transport._tensors = None  # as after its own abort
    with pytest.raises(RankFailure):
        transport.check()


@pytest.mark.parametrize("kernels", ["native", "torch", "graphs"])
@pytest.mark.parametrize("family", ["llama", "hybrid"])
@pytest.mark.every(2)
def test_nan_fails_its_own_request_and_no_other(cuda, unchecked, llama, tmp_path, family, kernels):
    clean = llama if family == "llama" else models.save_model(tmp_path / "clean", **HYBRID_MOE)
    engine = SMALL | {"kernels": kernels.replace("graphs", "triton"), "dtype": "float32", "max_batch": 2, "width": 2}
    engine["device"], length = "cuda" if kernels == "graphs" else "cpu", 5
    good = [p for p in ([1], [2, 3], [4], [5]) if POISON not in models.greedy(clean, tuple(p), length)][:2]
    refused = pytest.raises(GenerationError, match=r"1 of 3 prompts failed. Prompt 1: .*not finite")
    with local(poisoned(clean, tmp_path / "model"), 2, "lookup", **engine) as llm, refused as caught:
        llm.generate([[POISON, 1, 2, 3, 4, 5, 6], *good], SamplingParams(max_tokens=length))
    failed, *others = caught.value.results
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert [result.token_ids for result in others] == [models.greedy(clean, tuple(p), length) for p in good]


@pytest.mark.parametrize("method", ["draft", "cospec"])
def test_nan_under_other_methods(llama, blurred, tmp_path, method):
    model = edited(llama, tmp_path / "model", lambda tensors: tensors["lm_head.weight"][3].fill_(torch.inf))
    random_arbitrator(model, blurred, tmp_path / "head")
    engine = {"head": tmp_path / "head"} if method == "cospec" else {"rule": "ratio"}
    with local(model, 2, method, draft_model=blurred, **engine) as llm, pytest.raises(GenerationError):
        llm.generate([[1]], SamplingParams(max_tokens=9, temperature=1, logprobs=1))


def test_a_draft_model_of_nans_does_not_bias_the_ratio_rule(llama, tmp_path):
    draft = edited(llama, tmp_path / "draft", lambda tensors: tensors["lm_head.weight"].fill_(torch.nan))
    settings = SamplingParams(max_tokens=12, temperature=1, seed=1)
    with local(llama, 1, "draft", draft_model=draft, rule="ratio") as llm, local(llama) as plain:
        assert llm.generate([[1]], settings)[0].token_ids == plain.generate([[1]], settings)[0].token_ids


def test_a_job_gives_nan_an_error_line_and_tries_it_again(job, chatty, tmp_path):  # noqa: F811
    lines = [{"prompt_token_ids": [POISON]}, {"prompt_token_ids": [1], "max_tokens": 1}]
    model = poisoned(chatty, tmp_path / "model")
    for _ in range(2):
        code, out = job(lines, model=model)
        assert code == 3 and "not finite" in out[1]["error"] and "text" in out[2]
        assert len(read_lines(job.output)) == 2


@pytest.mark.parametrize(
    ("status", "cached", "offline", "absent"),
    [
        (503, ["config.json", "model.safetensors"], False, False),
        (404, ["config.json"], False, True),
        (None, ["config.json"], False, False),
        (None, ["config.json", "model.safetensors"], False, True),
        (None, ["config.json"], True, True),
    ],
)
def test_an_outage_is_not_an_absent_file(monkeypatch, status, cached, offline, absent):
    errors = huggingface_hub.errors

    def download(*_, **__):
        cause = errors.HfHubHTTPError.__new__(errors.HfHubHTTPError) if status else ConnectionError("no route")
        cause.response = SimpleNamespace(status_code=status)
        raise errors.LocalEntryNotFoundError("not in the cache") from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, f, revision: f if f in cached else None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    if absent:
        assert Source("test/tiny").find("chat_template.jinja") is None
    else:
        with pytest.raises(InputError, match=r"chat_template\.jinja could not be fetched"):
            Source("test/tiny").find("chat_template.jinja")


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("kept", ["both", "equal", "lm_head"])
def test_the_files_decide_whether_the_embedding_is_tied(llama, tmp_path, stages, kept):
    def change(tensors):
        if kept != "both":
            tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"].clone()

    untied = edited(llama, tmp_path / "untied", change)
    model = edited(untied, tmp_path / "tied", lambda x: kept == "lm_head" and x.pop("model.embed_tokens.weight"))
    edit_json(Path(model, "config.json"), tie_word_embeddings=True)
    with local(model, stages) as llm:
        assert models.is_greedy(untied, [1, 2], llm.generate([[1, 2]], SamplingParams(max_tokens=9))[0].token_ids)
        target = llm.pipeline.driver.target
        assert (target.embedding is target.lm_head) == (kept != "both")


@pytest.mark.parametrize(("generation", "expected"), [(5, {5}), ([5, 6], {5, 6}), (None, {2})])
def test_the_generation_configs_eos_replaces_the_models(chatty, tmp_path, generation, expected):
    folder = Path(shutil.copytree(chatty, tmp_path / "model"))
    edit_json(folder / "config.json", eos_token_id=2)
    edit_json(folder / "generation_config.json", eos_token_id=generation)
    source = Source.of_model(str(folder))
    assert request_maker(source, describe_model(source.read_json("config.json"))).eos_tokens == expected | {models.EOS}
