"""`cache.dtype=fp8` changes the text, and then keeps it the same for every method, stage count and backend."""

import shutil

import pytest
import torch

from spd import InputError, SamplingParams
from spd.engine.jobs.model_hash import model_hash
from spd.engine.planning.needs import rank_needs
from tests import models
from tests.drafters import Oracle, local, scattered
from tests.test_families import SPARSE
from tests.test_prefix_cache import METHODS, drafting
from tests.test_wrong_answers import edited

PROMPT, SAMPLING = models.random_prompt(20), SamplingParams(max_tokens=16, logprobs=0)


def logprobs(model, stages=1, speculation="none", **settings):
    with local(model, stages, speculation, **{"dtype": "float32", "cache_dtype": "fp8"} | settings) as llm:
        (result,) = llm.generate([PROMPT], SAMPLING)
    assert speculation == "none" or result.stats["drafted"] > 0
    return result.token_ids, [each["logprob"] for each in result.logprobs]


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("sparse"), "deepseek_v32", **SPARSE | {"num_hidden_layers": 2})


@pytest.mark.parametrize("kind", ["llama", "alternating", "hybrid", "sparse"])
def test_trees_and_stages_keep_the_text(request, kind):
    model = request.getfixturevalue(kind)
    tokens, plain = logprobs(model)
    assert plain != logprobs(model, cache_dtype="auto")[1]
    oracle = Oracle(answers={tuple(PROMPT): tokens}, place=scattered, width=6, siblings=True)
    assert logprobs(model, 2, oracle) == (tokens, pytest.approx(plain, abs=1e-4 * (kind == "hybrid")))
    assert logprobs(model, 2, oracle, kernels="torch") == (tokens, pytest.approx(plain, abs=1e-3))


@pytest.mark.parametrize("method", METHODS[1:])
def test_every_lossless_method_keeps_it(llama, tmp_path, method):
    assert logprobs(llama, 2, method, **drafting(method, llama, tmp_path)) == logprobs(llama)


def test_the_same_on_cuda(any_cuda, unchecked, alternating):
    tokens, plain = logprobs(alternating)
    oracle = Oracle(answers={tuple(PROMPT): tokens}, place=scattered, width=3, siblings=True)
    engine = {"device": "cuda", "max_context": 64, "max_rows": 8, "max_batch": 1}
    assert logprobs(alternating, 2, oracle, **engine) == (tokens, pytest.approx(plain, abs=1e-2))


@pytest.mark.parametrize("name", ["{0}_scale", "{0}_proj.{0}_scale"])
def test_a_checkpoints_scales_bring_large_values_into_range(llama, tmp_path, name):
    def enlarged(factor, scales):
        def change(tensors):
            for layer in (f"model.layers.{index}.self_attn." for index in range(5)):
                for larger, smaller in ("kq", "vo"):
                    tensors[f"{layer}{larger}_proj.weight"] *= factor
                    tensors[f"{layer}{smaller}_proj.weight"] /= factor
                    tensors |= {layer + name.format(larger): torch.tensor(each) for each in scales}

        shutil.rmtree(tmp_path / "edited", ignore_errors=True)
        return edited(llama, tmp_path / "edited", change)

    assert logprobs(enlarged(1024.0, [1024.0])) == logprobs(llama) != logprobs(enlarged(1024.0, []))
    with pytest.raises(InputError, match=r"k_scale .* is not positive"):
        logprobs(enlarged(1.0, [0.0]))


def test_it_halves_the_cache_and_is_part_of_the_fingerprint(chatty):
    found = []
    for kind in ("auto", "fp8"):
        with local(chatty, dtype="bfloat16", cache_dtype=kind) as llm:
            (needs,) = rank_needs(llm.pipeline.plan, llm.pipeline.method)
            found.append((needs.per_token, model_hash(llm.pipeline), llm.report()["settings"]["cache"]["dtype"]))
    (plain, before, _), (half, after, reported) = found
    assert plain == 2 * half and before != after and reported == "fp8"
    with pytest.raises(InputError, match=r"cache\.dtype=fp8_e5m2 is not known"):
        local(chatty, cache_dtype="fp8_e5m2")
