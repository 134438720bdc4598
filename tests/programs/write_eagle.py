"""Writes tests/samples/eagle: random EAGLE-3 drafters, saved by `speculators` 0.9.0, and its logits for three steps.

python -m tests.programs.write_eagle FOLDER
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig

from tests import models

PROMPT, TOKENS, DRAFT_VOCABULARY = 19, 14, 40
KINDS = {
    "plain": ("llama", 1, {}),
    "normed": ("qwen3", 1, {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True}),
    "deep": ("llama", 2, {"fc_norm": True, "eagle_aux_hidden_state_layer_ids": [6, 1, 3]}),
}


def make(family, layers, flags):
    shape = models.SHAPE | {"num_hidden_layers": layers, "intermediate_size": 24, "num_key_value_heads": 1}
    rope = {"rope_type": "default", "rope_theta": 500.0}
    layer = transformers.AutoConfig.for_model(family, **shape, rope_parameters=rope, attn_implementation="eager")
    verifier = VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"])
    common = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=verifier,
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer, draft_vocab_size=DRAFT_VOCABULARY, speculators_config=common, **flags
    )
    model = Eagle3DraftModel(config).requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(1)
    for weight in models.randomise(model, seed=1).parameters():
        weight.copy_(weight.bfloat16())
    token_ids = torch.randperm(96, generator=torch.Generator().manual_seed(2))[:DRAFT_VOCABULARY].sort().values
    model.d2t, model.t2d = token_ids - torch.arange(DRAFT_VOCABULARY), torch.isin(torch.arange(96), token_ids)
    return model


def main(folder):
    target = folder / "target"
    models.save_model(target, num_hidden_layers=8, intermediate_size=24)
    transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.bfloat16).save_pretrained(target)
    prompt = tuple(models.random_prompt(PROMPT))
    tokens = torch.tensor([[*prompt, *models.greedy(str(target), prompt, TOKENS)]])
    levels = models.reference(str(target))(tokens, output_hidden_states=True).hidden_states
    expected = {"tokens": tokens[0]}
    for name, (family, layers, flags) in KINDS.items():
        model, logits, fed = make(family, layers, flags), [], []
        if name == "plain":
            model.embed_tokens.weight.copy_(models.reference(str(target)).model.embed_tokens.weight)
        model.lm_head.register_forward_hook(lambda _, __, output, logits=logits: logits.append(output[0]))
        model.embed_tokens.register_forward_pre_hook(lambda _, inputs, fed=fed: fed.append(inputs[0][0]))
        taps = flags.get("eagle_aux_hidden_state_layer_ids", [2, 4, 5])
        states = torch.cat([levels[tap] for tap in taps], -1).float()
        model(states[:, :-1], tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=3)
        for step in range(3):  # Row i of a step has read the text's token i + 1 + step.
            assert fed[step][:-3].equal(tokens[0, 1 + step :][: len(fed[step]) - 3])
        expected[name] = torch.stack(logits)
        model.bfloat16().save_pretrained(folder / name)
        for path in (folder / name).glob("*.py"):
            path.unlink()
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
