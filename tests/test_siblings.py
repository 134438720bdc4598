"""`speculation=auto` finds a small sibling for a model on the hub, and does without it where it must."""

import json
import logging
import shutil
from dataclasses import replace
from unittest.mock import Mock

import huggingface_hub
import pytest

from spd import InputError, SamplingParams
from spd.configs.schema import Config, DoctorConfig, PipelineConfig
from spd.engine.bench.shapes import SHAPES
from spd.engine.runtime import tuning
from spd.engine.tasks.doctor import doctor
from spd.speculation.methods.draft import siblings
from spd.speculation.methods.draft.method import Draft
from spd.speculation.policy.timings import MEASURED_ROWS, Timings
from spd.stages.families import describe_model
from tests import models
from tests.drafters import local

LARGE, SMALL = "someone/Tiny-9B-Instruct-AWQ", "maker/Tiny-1B-Instruct"
PROMPT, SETTINGS = [1, 2, 3], SamplingParams(max_tokens=40)
SMOL = {"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True}
QWEN2 = {"model_type": "qwen2", "vocab_size": 152064}  # transformers' defaults are those of a 7B


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("Qwen/Qwen3-8B", "Qwen3-8B", "Qwen/Qwen3-0.6B"),
        ("Qwen/Qwen3-8B-Base", "Qwen3-8B", "Qwen/Qwen3-0.6B-Base"),
        ("Qwen/Qwen3-235B-A22B-Instruct-2507-FP8", "Qwen3-235B-A22B-FP8", "Qwen/Qwen3-0.6B"),
        ("Qwen/Qwen3-0.6B", "Qwen3-0.6B", None),
        ("Qwen/Qwen3.5-122B-A10B-FP8", "Qwen3.5-122B-A10B-FP8", "Qwen/Qwen3.5-0.8B"),
        ("Qwen/Qwen2.5-7B-Instruct-AWQ", QWEN2, "Qwen/Qwen2.5-0.5B-Instruct"),
        ("Qwen/Qwen2.5-Coder-7B", QWEN2, "Qwen/Qwen2.5-Coder-0.5B"),
        ("casperhansen/llama-3.3-70b-instruct-awq", "Llama-3.3-70B", "meta-llama/Llama-3.2-1B-Instruct"),
        ("meta-llama/Meta-Llama-3.1-70B", "Llama-3.3-70B", "meta-llama/Llama-3.2-1B"),
        ("meta-llama/Llama-3.1-8B-Instruct", "Llama-3.1-8B-W4A16-dense-sparsity", None),
        ("google/gemma-3-27b-it", "gemma-3-27b-it", "google/gemma-3-1b-it"),
        ("google/gemma-3-1b-it", "gemma-3-1b-it", None),
        ("openai/gpt-oss-120b", "gpt-oss-120b", None),
        ("x/SmolLM2-1.7B-Instruct", SMOL | {"hidden_size": 2048}, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("x/SmolLM2-360M-Instruct", SMOL | {"hidden_size": 960, "intermediate_size": 2560}, None),
    ],
)
def test_a_published_model_gets_a_sibling_of_at_most_an_eighth(shared, name, config, expected):
    if isinstance(config, str):
        config = json.loads((shared / f"published/configs/{config}.json").read_text())
    assert siblings.sibling_of(name, describe_model(config)) == (expected and (expected, True))


@pytest.fixture
def hub(llama, blurred, tmp_path, monkeypatch, caplog):
    """Maps repositories to their folders. Its key "asked" has those that were contacted."""
    folders = {LARGE: llama, SMALL: shutil.copytree(blurred, tmp_path / "small"), "asked": set()}

    def download(repository, filename, revision=None):
        folders["asked"].add(repository)
        if repository not in folders:
            raise OSError("403: this model is gated")
        if not (path := tmp_path / folders[repository] / filename).exists():
            error = huggingface_hub.errors.RemoteEntryNotFoundError
            raise error.__new__(error)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", Mock())
    series = siblings.Series("tiny", "llama", 96, {"maker/Tiny-1B|-Instruct": 1})
    monkeypatch.setattr(siblings, "SERIES", [*siblings.SERIES, series])
    caplog.set_level(logging.INFO)
    timed(monkeypatch, 0.05)
    return folders


def timed(monkeypatch, draft_pass):
    stage, lm_head, drafter = ([seconds] * len(MEASURED_ROWS) for seconds in (1, 0, draft_pass))
    monkeypatch.setattr(tuning, "assemble", lambda *_: Timings([stage] * 2, lm_head, drafter))


def run(llama, model=LARGE, **settings):
    """Returns the draft model in use, and the ticks."""
    with local(model, 2, "auto", **settings) as llm:
        (result,) = llm.generate([PROMPT], SETTINGS)
        used = llm.report()["settings"]["speculation"]["model"]
    assert models.is_greedy(llama, PROMPT, result.token_ids)
    return used, result.stats["ticks"]


def test_it_is_taken_unless_it_is_declined(hub, llama, caplog):
    declined, slow = run(llama, draft_model="none")
    assert declined is None and hub["asked"] == {LARGE}
    used, fast = run(llama)
    assert used == SMALL and fast < 0.6 * slow
    assert caplog.text.count(SMALL) == 1 and "speculation.model=none declines it" in caplog.text


@pytest.mark.parametrize(
    ("settings", "packed"), [({}, "int8"), ({"kernels": "torch"}, None), ({"draft_quantization": "none"}, None)]
)
def test_it_is_packed_where_that_is_faster(hub, settings, packed):
    with local(LARGE, 2, "auto", dtype="float32", **settings) as llm:
        assert llm.report()["settings"]["speculation"]["draft_quantization"] == packed


@pytest.mark.parametrize("fault", ["offline", "gated", "no weights", "cut short", "broken off", "slow"])
def test_the_job_runs_on_the_lookup_and_says_why(hub, llama, monkeypatch, caplog, fault):
    weights = hub[SMALL] / "model.safetensors"
    if fault == "offline":
        huggingface_hub.get_hf_file_metadata.side_effect = ConnectionError("this node is offline")
    elif fault == "gated":
        del hub[SMALL]
    elif fault == "no weights":
        weights.unlink()
    elif fault == "cut short":
        weights.write_bytes(weights.read_bytes()[:-100])
    elif fault == "broken off":
        monkeypatch.setattr(Draft, "fetch", Mock(side_effect=RuntimeError("the download has broken off")))
    else:
        timed(monkeypatch, 9)
    assert run(llama) == run(llama, draft_model="none")
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    reason = {"no weights": "no model.safetensors", "cut short": "damaged", "slow": "more time"}.get(fault, fault)
    assert SMALL in warning and reason in warning


def test_a_draft_model_that_was_named_stays_and_must_exist(hub, llama, monkeypatch):
    timed(monkeypatch, 9)
    assert run(llama, draft_model=SMALL)[0] == SMALL
    del hub[SMALL]
    with pytest.raises(InputError, match="gated"):
        run(llama, draft_model=SMALL)


def test_a_folder_gets_a_hint_and_no_download(hub, llama, caplog):
    assert run(llama, llama)[0] is None and not hub["asked"]
    assert f"speculation.model={SMALL} would" in caplog.text
    with pytest.raises(InputError, match="draft_quantization has no effect"):
        run(llama, llama, draft_quantization="int4")


@pytest.mark.parametrize(("memory_gb", "is_kept"), [(80, True), (46, False), (38.5, False)])
def test_doctor_names_it_and_never_lets_it_shorten_the_context(hub, tmp_path, capsys, memory_gb, is_kept):
    large = SHAPES["llama-70b"] | {"dtype": "bfloat16", "max_position_embeddings": 98304}
    small = large | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    for name, config in {"x/Llama-3.3-70B-Instruct": large, "meta-llama/Llama-3.2-1B-Instruct": small}.items():
        hub[name] = tmp_path / name
        hub[name].mkdir(parents=True)
        (hub[name] / "config.json").write_text(json.dumps(config))
    config = Config("doctor", "x/Llama-3.3-70B-Instruct", pipeline=PipelineConfig(4), doctor=DoctorConfig(memory_gb))
    assert doctor(config) == 0
    shown = capsys.readouterr().out
    assert "Llama-3.2-1B-Instruct" in shown and ("does not fit" not in shown) == is_kept
    doctor(replace(config, speculation=replace(config.speculation, model="none")))
    assert (shown[shown.index("It fits") :] in capsys.readouterr().out) != is_kept
