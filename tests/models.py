"""Tiny random checkpoints, saved by transformers, and what transformers makes of them."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SHAPE = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
HYBRID = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 4,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
ALTERNATING = {
    "layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"],
    "use_sliding_window": True,
    "sliding_window": 20,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
VISION |= {"projection_intermediate_size": 16}
BOS, EOS = 256, 257
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant{{ '?' if enable_thinking else '' }}:{% endif %}"
)


def randomise(model, seed):
    """Large weights, and norms and biases that matter, so that a wrong layer changes the text."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if "A_log" in name:
                weight.copy_(noise - 2)  # slow decay: the recurrent state must be remembered
            elif "forget_gate.dt_bias" in name:
                weight.copy_(20 * noise - 20)  # from no decay to the fastest
            elif name.endswith(("hc.base", "hc.scale", "hc_base", "hc_scale")):
                weight.copy_(noise)
            elif weight.dim() == 1:
                weight += 0.2 * noise
            else:
                gain = 0.6 if "o_proj" in name else 1.5  # attention alone would settle into a loop
                weight.copy_(noise * (1.0 if "embed" in name else gain * weight.shape[-1] ** -0.5))
        for name, bias in model.named_buffers():
            if "e_score_correction_bias" in name:
                bias.copy_(0.2 * torch.randn(bias.shape, generator=generator))
            elif "layer_scalar" in name:
                bias.uniform_(0.5, 1.5, generator=generator)
            elif "tid2eid" in name:  # Some tokens name an expert twice.
                bias.random_(model.config.n_routed_experts, generator=generator)
    return model


def auto_class(config):
    """transformers has GLM-5.3-Flash only with its vision tower."""
    is_text = config.model_type != "glm5_next"
    return transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText


def save_model(folder, model_type="llama", seed=0, save=None, **changes):
    settings = (
        {"text_config": SHAPE | changes, "vision_config": VISION} if model_type == "glm5_next" else SHAPE | changes
    )
    config = transformers.AutoConfig.for_model(model_type, **settings)
    randomise(auto_class(config).from_config(config), seed).save_pretrained(folder, **save or {})
    return str(folder)


def save_blurred(model, folder, blur=0.1):
    """A copy with noise on its weights: a draft model that is often right."""
    copy, generator = transformers.AutoModelForCausalLM.from_pretrained(model), torch.Generator().manual_seed(1)
    for weight in copy.requires_grad_(False).parameters():
        weight *= 1 + blur * torch.randn(weight.shape, generator=generator)
    copy.save_pretrained(folder)
    return str(folder)


def save_tokenizer(folder):
    """One token per byte, so that characters span tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>"])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


@cache
def reference(folder, dtype=torch.float64):
    config = transformers.AutoConfig.from_pretrained(folder)
    return auto_class(config).from_pretrained(folder, dtype=dtype, experts_implementation="eager")


@torch.no_grad()
def reference_logits(folder, prompt, tokens, dtype=torch.float64):
    """transformers' logits for each of `tokens`, given those before it."""
    return reference(folder, dtype)(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]


def is_greedy(folder, prompt, tokens):
    """By induction, this is equality with transformers' greedy text, at the cost of one pass."""
    return reference_logits(folder, prompt, tokens).argmax(1).tolist() == tokens


@cache
def greedy(folder, prompt, count):
    output = reference(folder).generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


def random_prompt(length, seed=0, vocabulary=96):
    return torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
