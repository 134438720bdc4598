"""A model whose layers have different head sizes takes a family, and nothing else."""

import json
import re
from dataclasses import asdict, replace

import pytest
import torch
import transformers

from spd import InputError, SamplingParams
from spd.engine.planning.needs import rank_needs
from spd.stages.families import describe_model, qwen3
from spd.stages.rotary import rotary_from_config
from spd.stages.spec import ModelSpec
from tests import models
from tests.drafters import Oracle, local, scattered
from tests.kernels import DELTA
from tests.processes import ROOT
from tests.standin import streams

LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
USUAL = models.SHAPE | LAYERS | {"use_sliding_window": True, "sliding_window": 6}
OWN = {  # by layer
    1: {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 32},
    2: {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16},
}
PROMPT, TOKENS = models.random_prompt(30), 10


def describe(config, spec, as_qwen3=qwen3.describe):
    spec, own = as_qwen3(config, spec), {}
    for layer, sizes in OWN.items():
        heads, kv_heads, dim = sizes["num_attention_heads"], sizes["num_key_value_heads"], sizes["head_dim"]
        rope = tuple(rotary_from_config(config, dim).frequencies), 1.0
        own[layer] = replace(spec.mixers[layer], heads=heads, kv_heads=kv_heads, head_dim=dim, rope=rope)
    return replace(spec, own_mixers=own)


@pytest.fixture(autouse=True)
def family(monkeypatch):
    monkeypatch.setattr(qwen3, "describe", describe)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Returns the folder of a Qwen3 with attention layers from other Qwen3s, and transformers' tokens and logprobs."""

    def built(sizes):
        return transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(**USUAL | sizes))

    model, folder = built({}), tmp_path_factory.mktemp("uneven")
    for layer, sizes in OWN.items():
        other = built(sizes).model

        def with_own_rope(_, arguments, named, rope=other.rotary_emb):
            return arguments, named | {"position_embeddings": rope(named["hidden_states"], named["position_ids"])}

        model.model.layers[layer].self_attn = other.layers[layer].self_attn
        other.layers[layer].self_attn.register_forward_pre_hook(with_own_rope, with_kwargs=True)
    models.randomise(model, 0).save_pretrained(folder)
    best, tokens = [], []
    for _ in range(TOKENS):
        logprob, token = model(torch.tensor([PROMPT + tokens]), use_cache=False).logits[0, -1].log_softmax(0).max(0)
        best, tokens = [*best, logprob.item()], [*tokens, token.item()]
    return folder, tokens, best


@pytest.mark.parametrize(("kernels", "stages"), [("native", 1), ("native", 3), ("torch", 2), ("triton", 1)])
def test_trees_give_transformers_tokens(request, unchecked, uneven, kernels, stages):
    folder, tokens, logprobs = uneven
    engine = {"kernels": kernels, "dtype": "float32", "max_context": 96, "max_rows": 8, "max_batch": 1}
    if kernels == "triton":
        request.getfixturevalue("cuda")
        engine["device"] = "cuda"
    oracle = Oracle(answers={tuple(PROMPT): tokens}, place=scattered, width=3, siblings=True)
    with local(folder, stages, oracle, **engine) as llm:
        (result,) = llm.generate([PROMPT], SamplingParams(max_tokens=TOKENS, logprobs=0))
        assert llm.pipeline.size.window_blocks
    assert result.token_ids == tokens and result.stats["accepted"] > 2
    assert [each["logprob"] for each in result.logprobs] == pytest.approx(logprobs, abs=1e-4)
    assert kernels != "triton" or streams.counts()["replay"]


def test_the_planner_sums_the_layers_own_sizes(uneven):
    with local(uneven[0], 2, layers=[2, 2], dtype="float32") as llm:
        needs = rank_needs(llm.pipeline.plan, llm.pipeline.method)
    keys_and_values = 2 * 4  # in float32
    assert [each.per_token // keys_and_values for each in needs] == [2 * 8 + 1 * 32, 2 * 16 + 2 * 8]
    assert [each.per_window_token // keys_and_values for each in needs] == [2 * 8, 2 * 16]


def test_other_ranks_get_the_same_mixers():
    spec = describe_model(USUAL | {"model_type": "qwen3"})
    spec = replace(spec, own_mixers=spec.own_mixers | {3: DELTA})
    received = ModelSpec.from_json(json.loads(json.dumps(asdict(spec))))
    assert received == spec and len(set(received.mixers)) == 4 and received.is_recurrent


def test_recurrent_layers_of_two_sizes_are_refused(monkeypatch):
    own = {0: DELTA, 1: replace(DELTA, key_dim=4)}
    monkeypatch.setattr(qwen3, "describe", lambda _, spec: replace(spec, own_mixers=own))
    with pytest.raises(InputError, match="recurrent layers differ"):
        describe_model(USUAL | {"model_type": "qwen3"})


def test_the_engine_does_not_ask_what_kind_a_layer_is():
    own_fields = re.compile(r"\.(kv_heads|head_dim|window_layers|delta_\w+)\b|\b(Attention|Delta)Spec\b")
    paths = [path for folder in ("planning", "core", "runtime") for path in (ROOT / "engine" / folder).glob("*.py")]
    assert paths and not [path for path in paths if own_fields.search(path.read_text())]
