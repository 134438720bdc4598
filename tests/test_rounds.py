"""draft, minedraft and flexdraft give the target's text, and their drafts are accepted."""

import json
import shutil
from functools import reduce
from itertools import pairwise

import pytest
from safetensors.torch import load_file, save_file

from spd import InputError, SamplingParams
from spd.configs.schema import Config, SpeculationConfig
from spd.engine.tasks.generate import generate
from spd.speculation.drafter import Drafter
from spd.speculation.policy.growth import Growth
from spd.speculation.tree import Guess, Node
from tests import models
from tests.drafters import local, lone_tree
from tests.processes import write_lines

PROMPTS = [models.random_prompt(1 + 5 * index, index) for index in range(9)]
MIXED = [SamplingParams(max_tokens=12 + 7 * index, temperature=index % 2, seed=index) for index in range(9)]
METHODS = ["draft", "minedraft"]


@pytest.fixture(scope="module")
def plain(llama):
    with local(llama) as llm:
        return [result.token_ids for result in llm.generate(PROMPTS, MIXED)]


def total(results, name):
    return sum(result.stats[name] for result in results)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("stages", "dedicated"), [(1, False), (1, True), (2, False), (3, True)])
@pytest.mark.every(3)
def test_a_half_right_draft_model_gives_the_plain_text(llama, blurred, plain, method, stages, dedicated):
    with local(llama, stages, method, draft_model=blurred, dedicated_head=dedicated, max_rows=14) as llm:
        results = llm.generate(PROMPTS, MIXED)
    assert [result.token_ids for result in results] == plain
    assert models.is_greedy(llama, PROMPTS[8], plain[8])
    assert 0.3 < total(results, "accepted") / total(results, "drafted") < 0.9


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("family", "stages", "width"), [("llama", 1, 5), ("llama", 3, 2), ("hybrid", 2, 4)])
@pytest.mark.every(2)
def test_a_perfect_drafter_yields_the_full_length_in_every_round(request, method, family, stages, width):
    model = request.getfixturevalue(family)
    settings = [SamplingParams(max_tokens=41, temperature=i % 2, seed=i, frequency_penalty=0.5) for i in range(5)]
    with local(model, stages, method, draft_model=model, width=width, max_rows=24) as llm:
        results = llm.generate(PROMPTS[:5], settings)
        assert llm.report()["tokens_per_pass"] == width
    assert total(results, "accepted") == total(results, "drafted") == 5 * 40 // width * (width - 1)


def test_a_recurrent_draft_model_is_rolled_back(hybrid, tmp_path):
    """Its drafts must be those that it would make from scratch."""
    draft, prompt = models.save_blurred(hybrid, tmp_path), PROMPTS[2]
    with local(hybrid, 2, "draft", draft_model=draft) as llm:
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=60))
    assert models.is_greedy(hybrid, prompt, result.token_ids)
    right = models.reference_logits(draft, prompt, result.token_ids).argmax(1).tolist()
    run = accepted = 0
    for guess, token in zip(right[1:-1], result.token_ids[1:-1], strict=True):
        run = run + 1 if guess == token and run < 3 else 0
        accepted += run > 0
    assert result.stats["accepted"] == accepted > 10


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.every(2, first=1)
def test_pre_emption_changes_nothing(llama, blurred, plain, method):
    with local(llama, 2, method, draft_model=blurred, cache_tokens=160) as llm:
        assert [result.token_ids for result in llm.generate(PROMPTS, MIXED)] == plain
        assert llm.report()["preemptions"] > 0 and llm.report()["acceptance"] > 0.3


@pytest.mark.parametrize(("target_size", "draft_size"), [(100, 104), (104, 100)])
@pytest.mark.parametrize("rule", ["seeded", "ratio"])
@pytest.mark.every(3)
def test_vocabularies_padded_to_different_sizes(tmp_path, target_size, draft_size, rule):
    folders = {104: models.save_model(tmp_path / "104", vocab_size=104), 100: tmp_path / "100"}
    shutil.copytree(folders[104], folders[100])
    tensors = load_file(folders[100] / "model.safetensors")
    save_file({k: x[:100] if len(x) == 104 else x for k, x in tensors.items()}, folders[100] / "model.safetensors")
    config = json.loads((folders[100] / "config.json").read_text())
    (folders[100] / "config.json").write_text(json.dumps(config | {"vocab_size": 100}))
    settings = [SamplingParams(max_tokens=150, temperature=t, seed=1, presence_penalty=1.0) for t in (0, 2)]
    with local(folders[target_size]) as llm:
        expected = llm.generate(PROMPTS[:2], settings)
    with local(folders[target_size], 2, "draft", draft_model=folders[draft_size], rule=rule) as llm:
        greedy, sampled = llm.generate(PROMPTS[:2], settings)
    assert greedy.token_ids == expected[0].token_ids
    assert (sampled.token_ids == expected[1].token_ids) == (rule == "seeded")
    assert (max(sampled.token_ids) >= 100) == (target_size == 104) and sampled.stats["accepted"] > 60


def test_a_draft_model_with_a_shorter_context(tmp_path):
    target, draft = (models.save_model(tmp_path / str(n), max_position_embeddings=n) for n in (64, 32))
    prompts = [models.random_prompt(length) for length in (20, 30, 59, 63)]
    with local(target, 2, "draft", draft_model=draft) as llm:
        results = llm.generate(prompts)
    for prompt, result in zip(prompts, results, strict=True):
        assert len(prompt) + len(result.token_ids) == 64 and models.is_greedy(target, prompt, result.token_ids)
    assert [result.stats["accepted"] for result in results] == [9, 2, 0, 0]


def test_a_draft_model_that_does_not_pay_gets_a_warning(llama, qwen3, tmp_path, caplog):
    source = write_lines(tmp_path / "in.jsonl", [{"prompt_token_ids": [1], "max_tokens": 80}])
    for number, draft in enumerate([llama, qwen3]):
        files = {"input": str(source), "output": str(tmp_path / str(number))}
        generate(
            Config(model=llama, device="cpu", threads=1, speculation=SpeculationConfig("draft", model=draft), **files)
        )
        assert ("probably costs time" in caplog.text) == (draft == qwen3)


def test_a_draft_model_with_other_tokens_is_refused(chatty, tmp_path):
    draft = shutil.copytree(chatty, tmp_path / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="another tokenizer"):
        local(chatty, 1, "draft", draft_model=draft)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("draft", {"draft_model": None}, "needs a draft model"),
        ("spd", {}, r"speculation\.model has no effect"),
        ("auto", {"rule": "ratio"}, r"speculation\.rule has no effect .* with a draft model"),
        ("draft", {"extra": 1}, "use minedraft"),
        ("minedraft", {"extra": 1, "rule": "ratio"}, "would bias"),
        ("minedraft", {"extra": -1}, "0 or more"),
        ("draft", {"max_rows": 3}, "Raise max_rows"),
        ("cospec", {}, "none is bundled"),
        ("cospec", {"threshold": 60}, "at most 1"),
    ],
)
def test_settings_that_cannot_work(llama, method, settings, message):
    with pytest.raises(InputError, match=message):
        local(llama, 1, method, **{"draft_model": llama} | settings)


def watch(llm):
    """Returns a list that gains, for each tick, the requests running, those sent, and those drafted after sending."""
    driver, ticks = llm.pipeline.driver, []
    schedule, draft = driver.scheduler.next_packet, driver.policy.drafter.evaluate

    def next_packet():
        ticks.append((len(driver.scheduler.running), set(), set()))
        flight = schedule()
        ticks[-1] = (ticks[-1][0], {t for _, t, _, _ in flight.parts if t.decoding} if flight else set(), set())
        return flight

    driver.scheduler.next_packet = next_packet
    driver.policy.drafter.evaluate = lambda trees, wanted, r: (
        ticks[-1][2].update(dict(wanted)) or draft(trees, wanted, r)
    )
    return ticks


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.every(3, first=1)
def test_minedraft_rotates_even_groups_and_falls_back_when_one_is_empty(llama, stages):
    lengths = [49] * 3 + [97] * 4 + [145]
    with local(llama, stages, "minedraft", draft_model=llama, dedicated_head=True, width=4, groups=stages + 1) as llm:
        ticks = watch(llm)
        llm.generate([[index] for index in range(8)], [SamplingParams(max_tokens=n) for n in lengths])
    groups = stages + 1
    for running in (8, 5):
        steady = [tick for tick in ticks if tick[0] == running][3 * groups : -1]
        assert len(steady) > 2 * groups
        assert {len(sent) for _, sent, _ in steady} == {running // groups, -(-running // groups)}
        for (_, sent, drafted), (_, next_sent, _) in pairwise(steady):
            assert drafted == next_sent and not drafted & sent
    alone = [tick for tick in ticks if tick[0] == 1][groups:]
    assert not any(drafted for *_, drafted in alone) and all(sent for _, sent, _ in alone[-stages::-stages])


@pytest.mark.parametrize(("rows", "kept"), [(2, [2, 0, 0]), (5, [3, 0, 2]), (7, [3, 1, 3]), (99, [3, 3, 3])])
def test_a_groups_rows_go_to_its_likeliest_paths(rows, kept):
    trees = [lone_tree([0]) for _ in kept]
    for tree, chances in zip(trees, ([0.9, 0.9, 1.0], [0.2, 1.0, 1.0], [0.7, 0.5, 0.9]), strict=True):
        tree.last_position = 9
        reduce(Node.extend, [Guess(0, chance) for chance in chances], tree.root)
    Growth(Drafter(), 4, siblings=False).choose(trees, range(rows), None)
    assert [len(list(tree.nodes())) - 1 for tree in trees] == kept


def test_trimming_gives_the_plain_text_in_no_more_rows(llama, blurred, plain):
    with local(llama, 1, "minedraft", draft_model=blurred, width=3, extra=2) as llm:
        scheduler, lengths = llm.pipeline.driver.scheduler, []
        schedule = scheduler.next_packet

        def spy():
            flight = schedule()
            lengths.append([len(list(tree.nodes())) for _, tree, _, _ in flight.parts if tree.decoding])
            return flight

        scheduler.next_packet = spy
        assert [result.token_ids for result in llm.generate(PROMPTS, MIXED)] == plain
    assert all(sum(each) <= 3 * len(each) for each in lengths) and any(max(each, default=0) > 3 for each in lengths)
