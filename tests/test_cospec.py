"""The arbitrator's limits, its training on a task where each model is right somewhere, and its bookkeeping."""

import json
import random
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from spd import InputError, SamplingParams
from spd.configs.schema import Config, PipelineConfig, SpeculationConfig, TrainConfig
from spd.engine.tasks.generate import generate
from spd.engine.tasks.train import train
from spd.speculation.methods.cospec import recipe as arbitration
from spd.speculation.methods.cospec.checkpoint import ARBITRATOR
from spd.speculation.methods.cospec.episodes import Decision, Episode, Step, advantages
from spd.speculation.methods.cospec.trainer import ArbitratorTrainer
from spd.speculation.policy.budget import Acceptance
from spd.speculation.policy.following import Following
from spd.speculation.policy.timings import Timings
from tests import models
from tests.drafters import local
from tests.heads import random_arbitrator
from tests.processes import write_lines
from tests.test_rounds import MIXED, PROMPTS, total


@pytest.fixture(scope="module")
def arbitrator(llama, blurred, tmp_path_factory):
    random_arbitrator(llama, blurred, folder := tmp_path_factory.mktemp("arbitrator"))
    return {"draft_model": blurred, "head": folder}


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.every(3)
def test_threshold_one_gives_the_targets_text(llama, arbitrator, stages):
    with local(llama) as llm:
        plain = llm.generate(PROMPTS, MIXED)
    with local(llama, stages, "cospec", threshold=1, **arbitrator) as llm:
        results = llm.generate(PROMPTS, MIXED)
        assert llm.report()["lossless"] is False
    assert [result.token_ids for result in results] == [result.token_ids for result in plain]
    assert total(results, "kept_mismatches") == 0 < total(results, "accepted")
    assert "kept_mismatches" not in plain[0].stats


def test_the_bundled_arbitrator_has_to_be_named(llama, blurred, arbitrator, tmp_path, monkeypatch):
    shutil.copytree(arbitrator["head"], tmp_path / "one")
    monkeypatch.setattr(ARBITRATOR, "bundled", tmp_path)
    with pytest.raises(InputError, match=r"speculation\.head=bundled .* lowers accuracy"):
        local(llama, 1, "cospec", draft_model=blurred)
    with local(llama, 1, "cospec", draft_model=blurred, head="bundled") as llm:
        assert llm.report()["settings"]["speculation"]["head"] == "the bundled arbitrator"


def test_a_threshold_below_zero_keeps_every_draft(llama, blurred, arbitrator):
    with local(llama, 2, "cospec", threshold=-0.1, width=5, **arbitrator) as llm:
        results = llm.generate(PROMPTS[:3], SamplingParams(max_tokens=41, logprobs=1))
    for prompt, result in zip(PROMPTS, results, strict=False):
        target, draft = (models.reference_logits(model, prompt, result.token_ids) for model in (llama, blurred))
        tokens, drafted = torch.tensor(result.token_ids), torch.arange(41) % 5 > 0
        assert torch.equal(tokens, torch.where(drafted, draft.argmax(1), target.argmax(1)))
        assert result.stats["accepted"] == result.stats["drafted"] == 32
        assert result.stats["kept_mismatches"] == (tokens != target.argmax(1)).sum() > 3
        expected = target.log_softmax(1).gather(1, tokens[:, None])[:, 0].tolist()
        assert [entry["logprob"] for entry in result.logprobs] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [{}, {"model_type": "mistral", "sliding_window": 12}], ids=["llama", "window"])
def test_decoding_with_a_cached_context_gives_trainings_probabilities(tmp_path, shape, dtype):
    model = models.save_model(tmp_path / "model", **shape)
    draft = models.save_blurred(model, tmp_path / "draft")
    network = random_arbitrator(model, draft, tmp_path / "head")
    with local(model, 2, "cospec", draft_model=draft, head=tmp_path / "head", threshold=0.5, dtype=dtype) as llm:
        own, episodes = llm.pipeline.driver.policy.rule.arbitrator, {}
        compute = own.chances

        def chances(rounds):
            for (tree, drafts, choices, _), each in zip(rounds, found := compute(rounds), strict=True):
                decisions = [Decision(place, False, chance, 0) for place, chance in enumerate(each)]
                step = Step(len(tree.tokens), drafts, choices, decisions)
                episodes.setdefault(tree, Episode(tree.tokens)).steps.append(step)
            return found

        own.chances = chances
        results = llm.generate(PROMPTS[:3], SamplingParams(max_tokens=30))
    assert total(results, "kept_mismatches") > 0 and total(results, "accepted") < total(results, "drafted")
    for episode in episodes.values():
        assert len(episode.steps) > 2
        assert network(episode).sigmoid().tolist() == pytest.approx([x.chance for x in episode.decisions], abs=1e-3)


def test_a_job_says_that_it_is_lossy_and_resumes_only_as_it_began(llama, arbitrator, tmp_path, caplog):
    speculation = SpeculationConfig("cospec", str(arbitrator["head"]), model=arbitrator["draft_model"], threshold=-1)
    source = write_lines(tmp_path / "in.jsonl", [{"prompt_token_ids": [1, 2], "max_tokens": 30}])
    config = Config(model=llama, device="cpu", input=str(source), output=str(tmp_path / "out.jsonl"))
    caplog.set_level("INFO")
    assert generate(replace(config, speculation=speculation)) == generate(replace(config, speculation=speculation)) == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["stats"]["kept_mismatches"] > 0
    assert "lossless: false" in caplog.text
    for other in (SpeculationConfig("none"), replace(speculation, threshold=0.5)):
        with pytest.raises(InputError, match="cospec"):
            generate(replace(config, speculation=other))
    with pytest.raises(InputError, match="another draft model"):
        local(llama, 1, "cospec", **arbitrator | {"draft_model": llama})


# Two models in which each character decides the next. A text ends in 1 unless it has once gone astray, to an x.
# From "a", only the target strays; from "d", only the draft; from "g", first the target and then the draft.
ROUTES = ("abcj1", "defk1", "ghil1")
STRAYS = {"target": {"b": "x", "h": "y"}, "draft": {"e": "z", "i": "w"}}
PROBLEMS = [{"prompt": f"{n}{route[0]}", "chat": False, "answer": 1} for n in range(2, 6) for route in ROUTES]


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    folders = {}
    for name, strays in STRAYS.items():
        folder = tmp_path_factory.mktemp(name)
        models.save_tokenizer(folder)
        models.save_model(folder, vocab_size=258, num_hidden_layers=2, eos_token_id=models.EOS)
        model, tokenizer = models.reference(str(folder)), transformers.AutoTokenizer.from_pretrained(folder)
        after = dict(pair for route in ROUTES for pair in pairwise(route)) | strays
        after |= dict.fromkeys("xyzw", "0") | dict.fromkeys("01", "</s>")
        model.requires_grad_(False).lm_head.weight.zero_()
        for state, (token, following) in enumerate(after.items()):
            model.model.embed_tokens.weight[tokenizer.convert_tokens_to_ids(token)] = 40 * torch.eye(32)[state]
            model.lm_head.weight[tokenizer.convert_tokens_to_ids(following), state] = 1
        model.save_pretrained(folder)
        folders[name] = str(folder)
    return folders


def trained(rivals, folder, threshold=None, **settings):
    folder.mkdir(exist_ok=True)
    train(
        Config(
            task="train", model=rivals["target"], device="cpu", dtype="float32", threads=1, output=str(folder / "head"),
            input=str(write_lines(folder / "problems.jsonl", PROBLEMS)), pipeline=PipelineConfig(2, transport="local"),
            speculation=SpeculationConfig("cospec", model=rivals["draft"], width=5, threshold=threshold),
            train=TrainConfig(batch_problems=3, rank=4, answer_tokens=8, learning_rate=0.02, **settings),
        )
    )  # fmt: skip
    return folder / "head"


def accuracy(model, **engine):
    with local(model, 1, "cospec" if engine else "none", dtype="float32", **engine) as llm:
        results = llm.generate([f"9{route[0]}" for route in ROUTES], SamplingParams(max_tokens=8), chat=False)
    return sum(result.text.endswith("1") for result in results) / len(results)


def test_labels_alone_teach_it_to_beat_both_models(rivals, tmp_path):
    assert accuracy(rivals["target"]) == accuracy(rivals["draft"]) == 1 / 3
    head = trained(rivals, tmp_path, epochs=6, updates=0)
    # The target's own rollouts never reach the draft's slip after "i", so only two routes are certain.
    assert accuracy(rivals["target"], draft_model=rivals["draft"], head=head / "supervised") >= 2 / 3


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.slow
def test_rewards_alone_teach_it_unless_they_are_shuffled(rivals, tmp_path, monkeypatch, shuffled):
    if shuffled:
        choose = random.Random(0)
        monkeypatch.setattr(arbitration, "advantages", lambda group: choose.sample(advantages(group), len(group)))
    head = trained(rivals, tmp_path, epochs=0.01, updates=12, rollouts=6)
    engine = {"draft_model": rivals["draft"]}
    assert accuracy(rivals["target"], head=head / "supervised", **engine) == 1 / 3
    assert (accuracy(rivals["target"], head=head, **engine) == 1) != shuffled


def test_an_interrupted_training_resumes_to_the_same_weights(rivals, tmp_path, monkeypatch):
    whole = load_file(trained(rivals, tmp_path / "whole", epochs=1, updates=3) / "head.safetensors")
    update, steps = ArbitratorTrainer._update, []

    def interrupted(trainer, rate):
        steps.append(trainer.step)
        if steps in ([0, 1, 2], [0, 1, 2, 2, 3, 4, 4, 5]):
            raise KeyboardInterrupt
        update(trainer, rate)

    monkeypatch.setattr(arbitration, "SAVE_SECONDS", 0)
    monkeypatch.setattr(ArbitratorTrainer, "_update", interrupted)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            trained(rivals, tmp_path / "parts", epochs=1, updates=3)
        monkeypatch.delattr(arbitration.Rollouts, "label", raising=False)
    resumed = load_file(trained(rivals, tmp_path / "parts", epochs=1, updates=3) / "head.safetensors")
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


def test_an_arbitrator_and_its_training_folder_of_format_1_still_open(tmp_path, monkeypatch):
    sample = Path(__file__).parent / "samples/cospec-v1"
    pair = {name: str(sample / name) for name in ("target", "draft")}
    with local(pair["target"], 2, "cospec", draft_model=pair["draft"], head=sample / "head", threshold=0.5) as llm:
        (result,) = llm.generate("2a", SamplingParams(max_tokens=40), chat=False)
    assert result.stats == json.loads((sample / "stats.json").read_text()) and result.stats["kept_mismatches"]
    shutil.copytree(sample / "head/work", tmp_path / "head/work")
    monkeypatch.delattr(arbitration.Rollouts, "play")  # all its work was done
    resumed = load_file(trained(pair, tmp_path, epochs=1.0, updates=1) / "head.safetensors")
    torch.testing.assert_close(resumed, load_file(sample / "head/head.safetensors"))


def test_a_threshold_that_is_given_in_training_is_the_arbitrators_default(rivals, tmp_path):
    engine = {"draft_model": rivals["draft"], "head": trained(rivals, tmp_path, 0.85, epochs=1, updates=0)}
    for given, used in [(None, 0.85), (0.6, 0.6)]:
        with local(rivals["target"], 1, "cospec", threshold=given, **engine) as llm:
            assert llm.report()["settings"]["speculation"]["threshold"] == used


def test_training_needs_an_answer_on_every_line(rivals, tmp_path, monkeypatch):
    monkeypatch.delitem(PROBLEMS[4], "answer")
    with pytest.raises(InputError, match='line 5: It has no "answer"'):
        trained(rivals, tmp_path)


@pytest.mark.parametrize("prefix", [False, True])
@pytest.mark.every(2)
def test_the_text_does_not_depend_on_preemption(llama, arbitrator, prefix):
    prompts = [models.random_prompt(35, index // 2) + [index] for index in range(6)]
    sampling, settings = SamplingParams(max_tokens=70), {"threshold": 0.3, **arbitrator}
    with local(llama, 1, "cospec", prefix=False, **settings) as llm:
        ample = llm.generate(prompts, sampling)
    with local(llama, 2, "cospec", cache_tokens=176, prefix=prefix, **settings) as llm:
        tight = llm.generate(prompts, sampling)
        assert llm.report()["preemptions"] > 2
    assert [result.token_ids for result in tight] == [result.token_ids for result in ample]
    assert total(tight, "kept_mismatches") == total(ample, "kept_mismatches") > 20


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "seed": 3}, {"repetition_penalty": 1.3}], ids=str)
@pytest.mark.parametrize(("stages", "threshold", "width"), [(2, 0.3, 3), (4, -1, 4), (3, 1, 2)])
def test_rounds_in_flight_give_the_same_text_in_fewer_ticks(
    llama, arbitrator, monkeypatch, stages, threshold, width, sampling
):
    settings, runs = {"threshold": threshold, "width": width, **arbitrator}, []
    with local(llama, stages, "cospec", **settings) as llm:
        for follows in (False, True):
            monkeypatch.setattr(Following, "repays", lambda *_, follows=follows: follows)
            params = SamplingParams(max_tokens=50, **sampling)
            runs.append([*llm.generate(PROMPTS[:1], params), *llm.generate(PROMPTS[1:3], params)])
    waiting, flying = runs
    assert [result.token_ids for result in flying] == [result.token_ids for result in waiting]
    assert total(flying, "kept_mismatches") == total(waiting, "kept_mismatches")
    assert (total(flying, "ticks") < total(waiting, "ticks")) == ("repetition_penalty" not in sampling)


@pytest.mark.parametrize(
    ("draft_pass", "in_turn", "repaid"), [(0.1, False, [8, 16]), (0.25, False, [8]), (5, False, []), (0.1, True, [])]
)
def test_a_round_follows_only_if_it_repays_its_drafting(draft_pass, in_turn, repaid):
    timings = Timings([[1.0] * 5] * 4, [0.0] * 5, [draft_pass] * 5, 0.001, in_turn=in_turn)
    following = Following(timings, 8, Acceptance(0.9))
    assert [guesses for guesses in (8, 16) if following.repays(guesses)] == repaid
