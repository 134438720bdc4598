"""Writes tests/samples/dflash: random drafters for tests/samples/eagle/target, and their logits after each root.

They are saved and run by `dflash` 0.1.0 and by `speculators` 0.9.0.

python -m tests.programs.write_dflash FOLDER
"""

import sys
from pathlib import Path

import torch
import transformers
from dflash.model import DFlashDraftModel, extract_context_feature
from safetensors.torch import load_file, save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel as SpeculatorsDFlash
from speculators.models.dflash import DFlashSpeculatorConfig
from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig

from tests import models

EAGLE = Path(__file__).parents[1] / "samples/eagle"
BLOCK, MASK, TAPS, DRAFT_VOCABULARY = 4, 95, [5, 2], 40
SHAPE = models.SHAPE | {"num_hidden_layers": 2, "intermediate_size": 16, "num_key_value_heads": 1}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
SCALED = {"target_layer_ids": [4, 1], "input_embedding_scale": 2, "output_multiplier": 0.5}
PACKAGE = {
    "dflash": {"dflash_config": {"mask_token_id": MASK}},
    "sliding": SLIDING | {"sliding_window": 9, "final_logit_softcapping": 2.0},
}
SPECULATORS = {
    "speculators": {"draft_vocab_size": DRAFT_VOCABULARY},
    "dspark": {"draft_vocab_size": 96, "markov_head_type": "vanilla"},
    "gated": {"draft_vocab_size": DRAFT_VOCABULARY, "markov_head_type": "gated", "sample_from_anchor": False},
    "rnn": {"draft_vocab_size": DRAFT_VOCABULARY, "markov_head_type": "rnn"},
}


def randomised(model):
    for weight in model.requires_grad_(False).parameters():
        weight.fill_(1)
    for weight in models.randomise(model, seed=1).parameters():
        weight.copy_(weight.bfloat16())
    return model.eval()


def by_dflash(changes, target, tokens, levels):
    changes = {"dflash_config": SCALED | {"mask_token_id": MASK}} | changes
    model = randomised(
        DFlashDraftModel(transformers.Qwen3Config(**SHAPE, **changes, block_size=BLOCK, num_target_layers=8))
    )
    states, logits = extract_context_feature(levels, model.target_layer_ids), {}
    for root in range(1, len(tokens) - BLOCK):
        block = target.model.embed_tokens(torch.tensor([[tokens[root], *[MASK] * (BLOCK - 1)]]))
        block *= changes["dflash_config"].get("input_embedding_scale", 1)
        hidden = model(torch.arange(root + BLOCK)[None], noise_embedding=block, target_hidden=states[:, :root])
        logits[root] = model.compute_logits(hidden[0, 1:], target.lm_head)
    return model, logits


def by_speculators(changes, target, tokens, levels):
    """A Markov head is given its own best guesses, as in decoding."""
    is_dspark = "markov_head_type" in changes
    common = SpeculatorsConfig(
        algorithm="dspark" if is_dspark else "dflash",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=BLOCK)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
    )
    layer = transformers.Qwen3Config(**SHAPE, **{} if is_dspark else SLIDING, attn_implementation="eager")
    shared = {"block_size": BLOCK, "mask_token_id": MASK, "aux_hidden_state_layer_ids": TAPS}
    shared |= changes | {"transformer_layer_config": layer, "speculators_config": common}
    model = randomised(
        DSparkDraftModel(DSparkSpeculatorConfig(**shared, markov_rank=16))
        if is_dspark
        else SpeculatorsDFlash(DFlashSpeculatorConfig(**shared))
    )
    model.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    token_ids = torch.arange(96)
    if model.use_draft_vocab:
        token_ids = torch.randperm(96, generator=torch.Generator().manual_seed(2))[:DRAFT_VOCABULARY].sort().values
        model.d2t, model.t2d = token_ids - torch.arange(DRAFT_VOCABULARY), torch.isin(torch.arange(96), token_ids)
    else:
        model.lm_head.weight.copy_(target.lm_head.weight)
    states, logits, first = torch.cat([levels[tap] for tap in TAPS], -1), {}, 1 - model.config.sample_from_anchor
    for root in range(1, len(tokens) - BLOCK):
        anchors, documents = (torch.arange(len(tokens)) == root)[None], torch.zeros_like(tokens)[None]
        hidden, base, *_ = model._backbone_forward(states, tokens[None], anchors, levels[-1], documents, max_anchors=1)
        logits[root], previous = base[0, first:], tokens[root].repeat(1, BLOCK - first + 1)
        for depth in range(is_dspark * (BLOCK - first)):
            bias = model.markov_head.block_bias(prev_token_ids=previous[:, :-1], hidden_states=hidden[:, first:])
            logits[root] = base[0, first:] + bias[0]
            previous[0, depth + 1] = token_ids[logits[root][depth].argmax()]
    return model, logits


def main(folder):
    target, tokens = models.reference(str(EAGLE / "target"), torch.float32), load_file(EAGLE / "expected.safetensors")
    levels, expected = target(tokens["tokens"][None], output_hidden_states=True).hidden_states, {}
    for name, changes in (PACKAGE | SPECULATORS).items():
        model, logits = (by_dflash if name in PACKAGE else by_speculators)(changes, target, tokens["tokens"], levels)
        expected |= {f"{name}.{root}": each.contiguous() for root, each in logits.items() if root >= 19}
        model.bfloat16().save_pretrained(folder / name)
        for path in (folder / name).glob("*.py"):
            path.unlink()
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
