"""DFlash and DSpark: their logits against their own packages', and what a block earns in flight."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from spd import InputError, SamplingParams
from spd.speculation.drafting.blocks import Blocks
from spd.speculation.tree import Guess
from tests import models
from tests.drafters import drafter_of, local, lone_tree, without_lookup
from tests.processes import ROOT
from tests.standin.ticks import counted_ticks, most
from tests.step_drafters import copy_of, edit_config

SAMPLES, TARGET = ROOT / "tests/samples/dflash", str(ROOT / "tests/samples/eagle/target")
KINDS = ["dflash", "sliding", "speculators", "dspark", "gated", "rnn"]
TEXT = load_file(ROOT / "tests/samples/eagle/expected.safetensors")["tokens"].tolist()
PROMPT, SETTINGS = TEXT[:19], SamplingParams(temperature=0, max_tokens=10)


def assert_like_the_package(llm, kind, prompts=(PROMPT,)):
    """Compares each position's best guesses and their probabilities, after every root of the sample's text."""
    drafter, seen, expected = drafter_of(llm), {}, load_file(SAMPLES / "expected.safetensors")
    receive, token_ids = drafter._blocks.receive, drafter.network.token_ids.cpu()

    def spy(tree, guesses):
        if tree.tokens == TEXT[: len(tree.tokens)]:
            seen[tree.root.position] = guesses
        receive(tree, guesses)

    drafter._blocks.receive = spy
    result = llm.generate(list(prompts), SETTINGS)[-1]
    drafter._blocks.receive = receive
    assert result.token_ids == TEXT[19:29] and len(seen) >= (2 if result.usage["cached_tokens"] else 5)
    for root, guesses in seen.items():
        chances, columns = expected[f"{kind}.{root}"].softmax(1).topk(8)
        assert [[guess.token for guess in each[:3]] for each in guesses] == token_ids[columns[:, :3]].tolist()
        found = torch.tensor([[guess.probability for guess in each] for each in guesses])
        torch.testing.assert_close(found, chances, atol=2e-4, rtol=0)
    return result


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kernels", ["torch", "native"])
def test_the_guesses_are_those_of_the_drafters_own_package(kind, kernels):
    with local(TARGET, 1, "auto", head=SAMPLES / kind, width=4, kernels=kernels, dtype="float32") as llm:
        assert_like_the_package(llm, kind)
        assert llm.report()["settings"]["speculation"]["method"] == "dflash"


@pytest.mark.parametrize(
    "layout",
    [
        {"stages": 3, "width": 5, "max_rows": 8},
        {"stages": 2, "width": 1, "dedicated_head": True},
        {"stages": 2, "width": 3, "passes": 0, "layers": [6, 2]},
    ],
    ids=str,
)
def test_in_a_batch_in_any_layout_and_behind_a_cached_prefix(layout):
    with local(TARGET, speculation="dflash", head=SAMPLES / "rnn", **layout) as llm:
        assert_like_the_package(llm, "rnn", [[1, 2, 3], [4] * 30, PROMPT])
        assert assert_like_the_package(llm, "rnn").usage["cached_tokens"] == 16


@pytest.mark.parametrize("kind", ["rnn", "sliding"])
@pytest.mark.every(2)
def test_on_a_gpu_a_block_runs_in_graphs_with_one_sync(cuda, unchecked, kind):
    settings = {"width": 3, "dtype": "float32", "max_rows": 8, "max_batch": 2, "max_context": 48, "device": "cuda"}
    with local(TARGET, 2, "dflash", head=SAMPLES / kind, **settings) as llm, counted_ticks() as ticks:
        assert_like_the_package(llm, kind)
    assert most(ticks.driver, "sync") <= 2 and most(ticks.driver, "launch") <= 4


@pytest.mark.parametrize(("kind", "drafts"), [("dflash", 3), ("dspark", 4)])
def test_right_blocks_fill_the_pipeline(kind, drafts):
    """The right token is each position's second guess at the depth of 2, and its first at the others."""
    text, ticks = [*PROMPT, *models.greedy(TARGET, tuple(PROMPT), 50)], {}
    for width in (1, 8):
        with local(TARGET, 3, "dflash", head=SAMPLES / kind, width=width, passes=1) as llm:
            without_lookup(llm)
            blocks = drafter_of(llm)._blocks

            def knowing(tree, _, receive=blocks.receive):
                pairs = [[token, (token + 1) % 96] for token in text[len(tree.tokens) :][:drafts]]
                pairs[1].reverse()
                receive(tree, [[Guess(first, 0.55), Guess(second, 0.4)] for first, second in pairs])

            blocks.receive = knowing
            (result,) = llm.generate([PROMPT], SamplingParams(max_tokens=40))
        assert PROMPT + result.token_ids == text[:-10]
        ticks[width] = result.stats["ticks"]
    assert ticks[8] < 0.8 * ticks[1] < 0.8 * 3 * 40


@pytest.mark.parametrize(("in_turn", "after_the_second"), [(False, [Guess(7, 0.5)]), (True, [])])
def test_a_markov_heads_guesses_hold_only_after_its_own(in_turn, after_the_second):
    tree, blocks = lone_tree([0]), Blocks(in_turn)
    blocks.receive(tree, [[Guess(5, 0.6), Guess(6, 0.3)], [Guess(7, 0.5)]])
    found = []
    for token in (5, 6):
        blocks.recall(tree, node := tree.add(tree.root, token))
        found.append(node.head_guesses)
        tree.retract(node)
    assert found == [[Guess(7, 0.5)], after_the_second]


def test_drafters_that_cannot_work_are_refused(llama, tmp_path):
    def refusal(model=TARGET, speculation="dflash", head=SAMPLES / "dspark", **settings):
        with pytest.raises(InputError) as caught:
            local(model, speculation=speculation, head=head, **settings)
        return str(caught.value)

    assert "needs speculation.head" in refusal(head=None)
    assert "not a DFlash" in refusal(head=ROOT / "tests/samples/eagle/plain")
    assert "not an EAGLE-3" in refusal(speculation="eagle")
    assert "another model" in refusal(models.save_model(tmp_path / "short", num_hidden_layers=3))
    assert "Raise max_rows" in refusal(max_rows=3) and "one pass" in refusal(passes=2)
    head = copy_of(SAMPLES / "dspark", tmp_path / "head")
    edit_config(head, mask_token_id=None)
    assert "mask_token_id None" in refusal(head=head)
    save_file({"candidate_selector.hidden_projection.weight": torch.zeros(1)}, tmp_path / "head/model.safetensors")
    assert "DFlash 2" in refusal(head=head)
