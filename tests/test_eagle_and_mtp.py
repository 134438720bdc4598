"""Published drafters: their logits against their own libraries', and what they earn in flight."""

import json
import logging
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from spd import InputError, SamplingParams
from spd.speculation.methods.eagle.drafter import Places
from spd.speculation.policy.timings import Timings
from spd.speculation.tree import Node
from tests import models
from tests.drafters import drafter_of, local, without_lookup
from tests.processes import ROOT, torchrun
from tests.processes import run as run_process
from tests.standin.ticks import counted_ticks, most
from tests.step_drafters import GLM, STEPS, Eagle, Mtp, copy_of, edit_config, spy_on_steps, trained
from tests.test_families import LATENT, SPARSE

SAMPLES = ROOT / "tests/samples/eagle"
TARGET, PROMPT_LENGTH = str(SAMPLES / "target"), 19
SMALL = {"vocab_size": 12, "num_hidden_layers": 8}  # A drafter learns this vocabulary in a second.
PROMPTS = [models.random_prompt(6, seed, 12) for seed in range(4)]
GREEDY = SamplingParams(temperature=0, max_tokens=26)


def steps_of(model, text, prompt_length, **settings):
    with local(model, 1, width=STEPS + 1, passes=STEPS, **settings) as llm:
        seen = spy_on_steps(llm, text)
        (result,) = llm.generate([text[:prompt_length]], SamplingParams(0, max_tokens=len(text) - prompt_length - 1))
    assert result.token_ids == text[prompt_length:-1] and result.stats["accepted"] >= 2 * STEPS
    assert {depth for _, depth, _ in seen} == set(range(STEPS))
    return seen


def assert_like_speculators(head, kind, speculation="eagle", **settings):
    expected = load_file(SAMPLES / "expected.safetensors")
    seen = steps_of(TARGET, expected["tokens"].tolist(), PROMPT_LENGTH, speculation=speculation, head=head, **settings)
    for root, depth, logits in seen:
        torch.testing.assert_close(logits.float(), expected[kind][depth, root - 1], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["plain", "normed", "deep"])
@pytest.mark.parametrize("kernels", ["torch", "native"])
def test_eagle_has_the_logits_of_speculators(kind, kernels):
    assert_like_speculators(SAMPLES / kind, kind, kernels=kernels, dtype="float32")


def in_authors_layout(folder, **changes):
    """The plain sample as the authors save one: no embedding, old RoPE keys, and the target's number of layers."""
    folder.mkdir()
    layer = json.loads((SAMPLES / "plain/config.json").read_text())["transformer_layer_config"]
    layer["rope_theta"] = layer.pop("rope_parameters")["rope_theta"]
    config = layer | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 40, "num_hidden_layers": 40}
    (folder / "config.json").write_text(json.dumps(config | changes))
    tensors = load_file(SAMPLES / "plain/model.safetensors")
    return {name.replace("layers.0.", "midlayer."): x for name, x in tensors.items() if "embed" not in name}


def test_the_authors_layout_is_read_and_auto_knows_it(tmp_path):
    torch.save(in_authors_layout(tmp_path / "head"), tmp_path / "head/pytorch_model.bin")
    assert_like_speculators(tmp_path / "head", "plain", speculation="auto")


def test_specforge_names_the_layers_that_output_the_states(tmp_path):
    changes = {"architectures": ["LlamaForCausalLMEagle3"]}
    changes["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}
    save_file(in_authors_layout(tmp_path / "head", **changes), tmp_path / "head/model.safetensors")
    assert_like_speculators(tmp_path / "head", "plain")


def test_draft_ids_are_offsets():
    offsets = load_file(SAMPLES / "plain/model.safetensors")
    with local(TARGET, speculation="eagle", head=SAMPLES / "plain") as llm:
        assert drafter_of(llm).head.token_ids.tolist() == offsets["t2d"].nonzero()[:, 0].tolist()


def with_mtp(folder, family, **changes):
    model = models.save_model(folder, family, **changes)
    drafter = Mtp(transformers.AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager"))
    drafter.save(model)
    return model, drafter


def chained_logits(step, states, text, root, depth):
    """The drafter's logits `depth` steps after `root`: each step appends its last output to the states."""
    states = states[:, :root]
    for _ in range(depth + 1):
        outputs, logits = step(torch.tensor([text[1 : states.shape[1] + 1]]), states)
        states = torch.cat([states, outputs[:, -1:]], 1)
    return logits[0, -1]


@torch.no_grad()
def assert_mtp_is_like(step, model, **settings):
    prompt = tuple(models.random_prompt(PROMPT_LENGTH))
    text = [*prompt, *models.greedy(model, prompt, 14)]
    states = models.reference(model)(torch.tensor([text]), output_hidden_states=True).hidden_states[-1].float()
    for root, depth, logits in steps_of(model, text, PROMPT_LENGTH, speculation="mtp", dtype="float32", **settings):
        torch.testing.assert_close(logits, chained_logits(step, states, text, root, depth), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kernels", ["torch", "native"])
@pytest.mark.parametrize(("family", "shape"), [("glm4_moe", GLM), ("deepseek_v3", LATENT)])
def test_mtp_has_the_logits_of_transformers(tmp_path, family, shape, kernels):
    model, _ = with_mtp(tmp_path, family, **shape)
    target = transformers.AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager")
    target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.5.*"]
    theirs = transformers.modeling_layers.MtpModel.from_pretrained(target)

    def step(tokens, states):
        outputs = theirs.forward_layer(0, states, torch.arange(1, tokens.shape[1] + 1)[None], None, input_ids=tokens)
        return outputs, target.lm_head(outputs)

    assert_mtp_is_like(step, model, kernels=kernels)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_qwen35_mtp_has_the_logits_of_its_parts(tmp_path, family):
    experts = models.EXPERTS | {"shared_expert_intermediate_size": 16} if family != "qwen3_5_text" else {}
    model, drafter = with_mtp(tmp_path, family, **models.HYBRID, **experts)
    assert_mtp_is_like(drafter.step, model)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_a_sparse_mtp_layer_has_its_own_indexer(tmp_path, family):
    model, drafter = with_mtp(tmp_path, family, **SPARSE)
    assert_mtp_is_like(drafter.step, model)


@pytest.fixture(scope="module")
def eagle(tmp_path_factory):
    model, head = models.save_model(tmp_path_factory.mktemp("target"), **SMALL), tmp_path_factory.mktemp("eagle")
    weights = load_file(path := Path(model, "model.safetensors"))  # Milder layers are easier to guess past.
    milder = {name: x / 3 for name, x in weights.items() if "down_proj" in name or "o_proj" in name}
    save_file(weights | milder, path, {"format": "pt"})
    trained(Eagle, model).save(head)
    return {"model": model, "speculation": "eagle", "head": head}


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    model = models.save_model(tmp_path_factory.mktemp("glm"), "glm4_moe", **GLM, **SMALL)
    trained(Mtp, model).save(model)
    return {"model": model, "speculation": "mtp"}


@pytest.fixture(params=["eagle", "mtp"])
def drafter(request):
    return request.getfixturevalue(request.param)


def run(settings, sampling=GREEDY, prompts=PROMPTS, alone=False, **others):
    """Returns the texts and the sums of their statistics. With `alone`, the lookup's guesses are left out."""
    with local(**settings | others) as llm:
        if alone:
            without_lookup(llm)
        results = llm.generate(prompts, sampling)
    sums = {key: sum(result.stats[key] for result in results) for key in ("ticks", "accepted", "drafted")}
    return [result.token_ids for result in results], sums


@pytest.mark.every(2)
def test_drafting_in_flight_takes_fewer_ticks_than_in_turn(drafter):
    """With nothing else in flight, a round takes as many ticks as there are stages."""
    texts, in_turn = run(drafter, alone=True, stages=1, width=4, passes=3)
    assert all(models.is_greedy(drafter["model"], *pair) for pair in zip(PROMPTS, texts, strict=True))
    same, in_flight = run(drafter, alone=True, stages=4, width=4, passes=3)
    assert same == texts
    assert in_flight["ticks"] < 0.9 * 4 * in_turn["ticks"] and in_turn["ticks"] < 0.6 * sum(map(len, texts))
    lookup = {"model": drafter["model"], "speculation": "lookup"}
    assert run(drafter, stages=4, width=4)[1]["ticks"] < run(lookup, stages=4, width=4)[1]["ticks"]


LAYOUTS = [
    {"stages": 2, "width": 1},
    {"stages": 3, "width": 5, "passes": 0, "max_rows": 7},
    {"stages": 2, "width": 3, "passes": 2, "dedicated_head": True},
    {"layers": [6, 2], "stages": 2, "width": 2, "cache_tokens": 64},  # All of EAGLE's taps lie before the last stage.
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.every(2)
def test_every_layout_keeps_the_text_and_accepts_drafts(drafter, layout):
    sampling = SamplingParams(temperature=0.3, seed=1, max_tokens=26)
    texts, sums = run(drafter, sampling, alone=True, **layout)
    assert texts == run({"model": drafter["model"]}, sampling)[0]
    assert sums["accepted"] > 0.3 * sum(map(len, texts))


@pytest.mark.every(2)
def test_graphs_give_the_guesses_of_an_eager_run(drafter, cuda, unchecked):
    def guesses(**settings):
        with local(**drafter, stages=2, width=2, passes=1, max_rows=4, max_batch=1, max_context=16, **settings) as llm:
            own, seen = drafter_of(llm), []
            own._receive = lambda wanted, x, f=own._receive: seen.append(x[:, : len(wanted), :2].copy()) or f(wanted, x)
            llm.pipeline.driver.syncs_cost_nothing = False
            with counted_ticks() as ticks:
                llm.generate(PROMPTS[:1], SamplingParams(max_tokens=4))
            return seen, most(ticks.driver, "replay")

    expected, _ = guesses(kernels="torch", dtype="float32")
    found, replays = guesses(kernels="triton", dtype="float32", device="cuda")
    assert replays >= 4 and len(expected) > 1
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_under_torchrun_every_rank_takes_part_in_the_check_at_load(eagle, tmp_path):
    command = torchrun(2, script=ROOT / "tests/programs/checked_drafter.py")
    done = run_process(*command, eagle["model"], eagle["head"], tmp_path / "loaded", fresh=True)
    assert done.code == 0, done.stderr


def test_the_drafter_shares_a_cached_prefix(eagle):
    """Here the token after the prefix is the same too, so the drafts are."""
    prompt = models.random_prompt(40, 0, 12)
    with local(**eagle, stages=2, width=1) as llm:
        seen = spy_on_steps(llm, [*prompt, *models.greedy(eagle["model"], tuple(prompt), 27)])
        _, second = (llm.generate([prompt], GREEDY)[0] for _ in range(2))
    assert second.usage["cached_tokens"] == 32
    half = len(seen) // 2
    torch.testing.assert_close([each[2] for each in seen[:half]], [each[2] for each in seen[half:]])


def test_a_draft_that_loses_its_place_is_forgotten():
    places, nodes = Places(sequences=2, drafts=2), [Node(0, 0) for _ in range(4)]
    assert [places.give(node) for node in (nodes[0], nodes[1], nodes[0])] == [2, 3, 2]
    assert places.give(nodes[1], 1) == 1  # It has become a root, and its old place is free.
    assert [places.give(node) for node in nodes[2:]] == [2, 3]
    assert places.of == {nodes[1]: 1, nodes[2]: 2, nodes[3]: 3}


def test_the_check_at_load_warns_of_a_wrong_convention_and_leaves_no_trace(eagle, tmp_path, caplog):
    with local(**eagle, stages=2) as llm:
        assert llm.pipeline.first_draft_acceptance > 0.5 and not caplog.text.count("test text")
        assert llm.report()["requests"] == llm.report()["prefill_tokens"] == 0
    tensors = load_file(Path(head := copy_of(eagle["head"], tmp_path / "head"), "model.safetensors"))
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].roll(1, 0)}, Path(head, "model.safetensors"))
    with caplog.at_level(logging.WARNING), local(**eagle | {"head": head}, stages=2) as llm:
        assert f"The drafter {head} guessed only" in caplog.text
        assert models.is_greedy(eagle["model"], PROMPTS[0], llm.generate(PROMPTS[:1], GREEDY)[0].token_ids)


def test_auto_finds_the_mtp_layer_and_does_without_one_that_was_dropped(mtp, tmp_path):
    with local(mtp["model"], speculation="auto", quantization="int8", dtype="float32") as llm:
        assert llm.report()["settings"]["speculation"]["method"] == "mtp"
        assert llm.pipeline.first_draft_acceptance > 0.5
    dropped = models.save_model(tmp_path, "glm4_moe", **GLM)
    with local(dropped, speculation="auto") as llm:
        assert llm.report()["settings"]["speculation"]["method"] == "lookup"
    with pytest.raises(InputError, match="has no MTP layer"):
        local(dropped, speculation="mtp")


@pytest.mark.parametrize(("stages", "pass_seconds", "passes"), [(2, 0.15, 8), (8, 0.5, 0), (1, 9, 8)])
def test_the_passes_follow_from_the_measured_times(mtp, stages, pass_seconds, passes):
    with local(**mtp, stages=stages) as llm:
        llm.pipeline.driver.policy.tune(
            Timings([[1.0] * 5] * (stages - 1) + [[0.4] * 5], [0.1] * 5, [pass_seconds] * 5)
        )
        method = llm.pipeline.method
    assert method.passes == passes


def test_drafters_that_do_not_fit_are_refused(eagle, llama, tmp_path):
    def refusal(model, **settings):
        with pytest.raises(InputError) as caught:
            local(model, **{"speculation": "eagle"} | settings)
        return str(caught.value)

    wide = models.save_model(tmp_path / "wide", hidden_size=64, **SMALL)
    assert "needs speculation.head=" in refusal(TARGET)
    assert "is not an EAGLE-3 drafter" in refusal(TARGET, head=ROOT / "tests/samples/head-v1")
    assert "its target has 12 tokens" in refusal(TARGET, head=eagle["head"])
    assert "reads states of size 32" in refusal(wide, head=eagle["head"])
    assert "after [6, 1, 3] layers, and this model has 5" in refusal(llama, head=SAMPLES / "deep")
    assert "speculation.rule has no effect on speculation=eagle" in refusal(TARGET, head=eagle["head"], rule="ratio")
    edit_config(head := copy_of(SAMPLES / "normed", tmp_path / "unflagged"), drop=["norm_before_fc"])
    assert "input_norm.weight, which its config does not call for" in refusal(TARGET, head=head)
    in_authors_layout(tmp_path / "code")
    (tmp_path / "code/pytorch_model.bin").write_bytes(pickle.dumps(Path(), protocol=2))
    assert "does not load safely" in refusal(TARGET, head=tmp_path / "code")
