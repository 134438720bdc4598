"""Several ranks share each stage, and give one rank's bits."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from spd import LLM, InputError, SamplingParams
from spd.configs.schema import Config, PipelineConfig
from spd.engine.planning.needs import rank_needs
from spd.engine.planning.plan import make_plan
from spd.stages.backends.triton.kernels import tiles
from spd.stages.backends.triton.kernels.cache import Geometry
from spd.stages.layers.decoder import load_layer
from spd.stages.loading.loader import LoadedModel
from spd.stages.shards import Shards
from tests import models
from tests.drafters import local
from tests.heads import random_flex, random_head
from tests.kernels import ATTENTION, BF16, UncheckedBackend
from tests.test_eagle_and_mtp import mtp  # noqa: F401 - a fixture
from tests.test_families import FAMILIES
from tests.test_quantised import SAMPLES
from tests.test_streams import oracle_of

PROMPTS = [models.random_prompt(21), 3 * models.random_prompt(4, 1)]
PARAMS = [
    SamplingParams(max_tokens=10, logprobs=96, prompt_logprobs=0, ignore_eos=True),
    SamplingParams(max_tokens=10, logprobs=96, temperature=0.8, seed=1, ignore_eos=True),
]


def saved(folder, family, seed=0, **changes):
    model_type, shape = FAMILIES[family]
    return models.save_model(folder, model_type, seed, **{"num_hidden_layers": 3} | shape | changes)


def answers(model, stages=1, speculation="none", **engine):
    with local(model, stages, speculation, **{"dtype": "float32", "max_context": 48} | engine) as llm:
        return llm.generate(PROMPTS, PARAMS)


def bits(results):
    return [(each.token_ids, each.logprobs, each.prompt_logprobs) for each in results]


def assert_same_at(model, *layouts, **engine):
    """A layout is (stages, degree). Every other one drafts trees."""
    alone = answers(model, **engine)
    for turn, (stages, degree) in enumerate(layouts):
        shared = answers(
            model, stages, oracle_of(PROMPTS, alone) if turn % 2 else "none", tensor_parallel=degree, **engine
        )
        assert bits(shared) == bits(alone) and (shared[0].stats["accepted"] > 2) == bool(turn % 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_same_bits(tmp_path, family):
    most = 2 if family == "deepseek_v4" else 3 if family == "glm5_next" else 4
    assert_same_at(saved(tmp_path, family), (1, most), (2, 2))


@pytest.mark.parametrize(
    "name", ["awq", "awq-experts", "gptq-act-order", "mxfp4", "compressed-nvfp4", "block-fp8-experts"]
)
def test_quantised_checkpoints_have_the_same_bits(name):
    assert_same_at(SAMPLES / name, (1, 2), (1, 3 if "experts" in name or name == "mxfp4" else 4))


def test_uneven_heads_a_tied_table_and_packing_at_load(tmp_path):
    sizes = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72, "vocab_size": 101}
    model = models.save_model(tmp_path, **sizes, tie_word_embeddings=True)
    assert_same_at(model, (1, 2), (2, 4), quantization="int4", cache_dtype="fp8")


@pytest.mark.parametrize("family", ["qwen3", "glm4_moe", "qwen3_5", "deepseek_v32", "deepseek_v4"])
def test_the_triton_kernels_have_the_same_bits(cuda, unchecked, tmp_path, family):
    model = saved(tmp_path, family, **{"o_groups": 4} if family == "deepseek_v4" else {})
    packing = {"quantization": "int4"} if family == "qwen3" else {}
    assert_same_at(model, (1, 4), (2, 2), device="cuda", dtype="bfloat16", graphs=False, max_rows=32, **packing)


def test_a_shards_kernels_sum_as_the_whole_ones_do(card, llama, monkeypatch):
    whole = ATTENTION.with_heads(8, 32)
    shares = [whole.with_heads(8 // degree, 32 // degree) for degree in (1, 2, 4)]
    assert {Geometry.of(each, BF16, card).parts for each in shares} == {16}
    sliced = []
    monkeypatch.setattr(tiles, "SLICED_INPUTS", 1)
    monkeypatch.setattr(tiles, "SLICED_OUTPUTS", 60)
    monkeypatch.setattr(UncheckedBackend, "check", lambda _, name, run: sliced.append("sliced" in name))
    for shards in (Shards(), Shards(1, 4)):
        backend = UncheckedBackend(card, BF16)
        with local(llama) as llm:
            model = llm.pipeline.driver.target
            load_layer(LoadedModel(backend, model.spec, model.weights, "int8", shards=shards), 0, 0)
    assert sliced[: len(sliced) // 2] == sliced[len(sliced) // 2 :] and len(set(sliced)) == 2


@pytest.mark.parametrize("method", ["auto", "mtp", "spd", "draft", "minedraft", "dedicated"])
def test_drafters_run_on_the_driver_alone(request, llama, blurred, tmp_path, method):
    model, settings = llama, {"draft_model": blurred, "width": 4}
    if method == "mtp":
        model, settings = request.getfixturevalue("mtp")["model"], {"width": 4}
    elif method == "spd":
        random_head(llama, tmp_path, [0, 2, 4])
        settings = {"head": tmp_path, "width": 4}
    elif method == "dedicated":
        method, settings = "auto", settings | {"dedicated_head": True}
    results = []
    for degree in (1, 2):
        with local(model, 2, method, tensor_parallel=degree, dtype="float32", **settings) as llm:
            results += llm.generate([[1, 2, 3, 4]], SamplingParams(max_tokens=30, logprobs=3))
    assert bits(results[:1]) == bits(results[1:]) and results[1].stats["drafted"]
    assert results[1].stats["accepted"] > 5 or method == "spd"


@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_processes_that_time_themselves_and_take_new_weights(tmp_path, transport):
    old, new = (saved(tmp_path / str(seed), "qwen3_5_moe", seed) for seed in (0, 1))
    engine = {"device": "cpu", "dtype": "float32", "threads": 1, "max_context": 48, "transport": transport}
    with LLM(old, 1 + (transport == "auto"), tensor_parallel=2, **engine) as llm:
        assert llm.pipeline.timings and bits(llm.generate(PROMPTS, PARAMS)) == bits(answers(old))
        llm.update_weights(load_file(Path(new, "model.safetensors")))
        assert bits(llm.generate(PROMPTS, PARAMS)) == bits(answers(new))


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "qwen3_5"])
def test_a_rank_holds_little_more_than_half(tmp_path, family):
    model, held, planned = saved(tmp_path, family, hidden_size=128), [], []
    for degree in (1, 2):
        with local(model, tensor_parallel=degree, kernels="torch") as llm:
            driver, (*_, needs) = llm.pipeline.driver, rank_needs(llm.pipeline.plan, llm.pipeline.method)
            caches = [each.entries for each in driver.target.backend.caches]
            held.append([sum(x.nbytes for x in tensors) for tensors in (driver.target.backend._held.values(), caches)])
            planned.append([needs.weights, needs.per_token])
    assert all((torch.tensor(each[1]) / torch.tensor(each[0])).max() < 0.6 for each in (held, planned))


def test_what_cannot_be_shared_is_refused_before_loading(llama, tmp_path):
    with pytest.raises(InputError, match=r"tensor_parallel=5.*at most 4"):
        local(llama, tensor_parallel=5)
    with pytest.raises(InputError, match="tensor_parallel must be a whole number"):
        local(llama, tensor_parallel=0)
    with pytest.raises(InputError, match=r"3 ranks make no whole stages.*--nproc-per-node"):
        make_plan(Config(model=llama, pipeline=PipelineConfig(tensor_parallel=2)), 3)
    random_flex(llama, tmp_path)
    with pytest.raises(InputError, match=r"flexdraft.*tensor_parallel=2"):
        local(llama, 1, "flexdraft", head=tmp_path, tensor_parallel=2)
