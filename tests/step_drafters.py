"""Tiny EAGLE-3 drafters and MTP layers, briefly trained, and a way to watch their logits."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from spd.speculation.tree import Guess
from tests import models
from tests.drafters import drafter_of

GLM = {
    "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1, "use_qk_norm": True, "attention_bias": True,
}  # fmt: skip
STEPS = 3


def causal(x):
    return torch.full((x.shape[1],) * 2, -torch.inf, dtype=x.dtype).triu(1)[None, None]


class Eagle(nn.Module):
    """Its parameters have the authors' names."""

    def __init__(self, target):
        super().__init__()
        self.config = config = transformers.LlamaConfig(**models.SHAPE | {"vocab_size": target.config.vocab_size})
        self.fc, self.midlayer = nn.Linear(96, 32, bias=False), LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm, self.norm = nn.RMSNorm(32, 1e-6), nn.RMSNorm(32, 1e-6)
        for name, size in {"q_proj": 32, "k_proj": 16, "v_proj": 16}.items():
            setattr(self.midlayer.self_attn, name, nn.Linear(64, size, bias=False))
        self.lm_head, self.rotary = nn.Linear(32, config.vocab_size, bias=False), LlamaRotaryEmbedding(config)
        self.embed = lambda tokens: F.embedding(tokens, target.get_input_embeddings().weight.detach())

    def first_state(self, levels):
        layers = len(levels) - 1
        return self.fc(torch.cat([levels[tap] for tap in (2, layers // 2, layers - 3)], -1))

    def step(self, tokens, state):
        layer = self.midlayer
        both = torch.cat([layer.input_layernorm(self.embed(tokens)), layer.hidden_norm(state)], -1)
        turns = self.rotary(state, torch.arange(tokens.shape[1])[None])
        x = state + layer.self_attn(both, position_embeddings=turns, attention_mask=causal(state))[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return x, self.lm_head(self.norm(x))

    def save(self, folder):
        self.config.draft_vocab_size = self.config.vocab_size
        self.config.save_pretrained(folder)
        save_file(self.state_dict(), Path(folder, "model.safetensors"))


class Mtp(nn.Module):
    """The target's own kinds of layer and norm, from transformers."""

    def __init__(self, target):
        super().__init__()
        decoder, config = target.get_decoder(), target.config
        index = max(index for index, layer in enumerate(decoder.layers) if hasattr(layer, "self_attn"))
        self.layer, self.fc = type(decoder.layers[index])(config, index), nn.Linear(64, 32, bias=False)
        self.enorm, self.hnorm, self.norm = (type(decoder.norm)(32, eps=config.rms_norm_eps) for _ in range(3))
        for name, weight in self.named_parameters():
            if weight.dim() == 1 and "norm" not in name:
                nn.init.zeros_(weight)
        models.randomise(self, seed=3)
        self.target = lambda: target

    def first_state(self, levels):
        return levels[-1]

    def step(self, tokens, state):
        decoder, positions = self.target().get_decoder(), torch.arange(tokens.shape[1])[None]
        x = self.fc(torch.cat([self.enorm(decoder.embed_tokens(tokens)), self.hnorm(state)], -1))
        turns = decoder.rotary_emb(x, positions)
        # A sparse layer's mask counts the tokens.
        mask = torch.arange(x.shape[1] + 1)[None] if hasattr(self.layer.self_attn, "indexer") else causal(x)
        y = self.layer(x, position_embeddings=turns, attention_mask=mask)
        x = self.norm(y[0] if isinstance(y, tuple) else y)
        return x, self.target().lm_head(x)

    def save(self, folder):
        """Adds the layer to the target's checkpoint in `folder`, with separate experts, as published ones have."""
        config = self.target().config
        if config.model_type.startswith(("glm", "deepseek")):
            edit_config(folder, num_nextn_predict_layers=1)
            extra = f"model.layers.{config.num_hidden_layers}"
            names = {"layer": "", "fc": ".eh_proj", "enorm": ".enorm", "hnorm": ".hnorm", "norm": ".shared_head.norm"}
        else:
            extra, names = "mtp", {"layer": ".layers.0", "fc": ".fc", "norm": ".norm"}
            names |= {"enorm": ".pre_fc_norm_embedding", "hnorm": ".pre_fc_norm_hidden"}
            edit_config(folder, mtp_num_hidden_layers=1)
        tensors = load_file(Path(folder, "model.safetensors"))
        for name, tensor in self.state_dict().items():
            module, _, rest = name.partition(".")
            name = f"{extra}{names[module]}.{rest}"
            stem, _, fused = name.rpartition(".")
            if not stem.endswith(".experts"):
                tensors[name] = tensor.float()
                continue
            parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
            for index, expert in enumerate(tensor.float()):
                for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                    tensors[f"{stem}.{index}.{part}.weight"] = weight.clone()
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def edit_config(folder, drop=(), **changes):
    path = Path(folder, "config.json")
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(config | changes))


def copy_of(source, folder):
    return str(shutil.copytree(source, folder))


def trained(kind, model, updates=200):
    """Fits a drafter to the target's greedy choices, for three steps that each read the last one's output."""
    torch.manual_seed(0)
    target = transformers.AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager")
    drafter, prompts = kind(target.requires_grad_(False)), torch.randint(target.config.vocab_size, (256, 6))
    texts = target.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=42, do_sample=False)
    levels = target(texts, output_hidden_states=True).hidden_states
    optimizer = torch.optim.AdamW(drafter.parameters())
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - update / updates)
        batch = torch.randint(len(texts), (8,))
        tokens, state, loss = texts[batch], drafter.first_state([level[batch] for level in levels]), 0
        for step in range(1, STEPS + 1):
            state, logits = drafter.step(tokens[:, step:-1], state[:, : tokens.shape[1] - step - 1])
            loss += F.cross_entropy(logits[:, 4:].flatten(0, 1), tokens[:, step + 5 :].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return drafter


def spy_on_steps(llm, text):
    """Makes the drafts follow `text`. Returns a list that gains (root's position, depth, logits) for each guess."""
    merged, drafter, seen = llm.pipeline.driver.policy.drafter, drafter_of(llm), []
    rank = drafter._rank

    def spy(levels, wanted, readback):
        for (tree, node), logits in zip(wanted, drafter.head.lm_head(levels[0].contiguous()), strict=False):
            seen.append((tree.root.position, node.position - tree.root.position, logits))
        rank(levels, wanted, readback)

    drafter._rank = spy
    merged.guesses = lambda _, node: [Guess(text[node.position + 1], 0.9)] if node.head_guesses else []
    return seen
