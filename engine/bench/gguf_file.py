"""Writes a Llama checkpoint as llama.cpp's GGUF, unquantised and without a tokenizer."""

from pathlib import Path

import torch
from torch import Tensor

from spd.stages.errors import InputError
from spd.stages.loading.model import open_weights
from spd.stages.loading.source import Source
from spd.stages.spec import Gate, ModelSpec

KINDS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
GGUF_KINDS = {"int8": "Q8_0", "int4": "Q4_0"}  # llama.cpp's forms with the bits of ours


def suits_gguf(spec: ModelSpec) -> bool:
    is_plain = spec.rotary_scale == 1 and spec.gate == Gate.SILU and not (spec.qkv_bias or spec.mlp_bias)
    return spec.family == "llama" and is_plain and not spec.quantised


def write_gguf(path: Path, source: Source, spec: ModelSpec, dtype: str) -> None:
    import gguf

    if dtype not in KINDS:
        raise InputError(f"llama.cpp has no {dtype}. Use one of: {', '.join(KINDS)}.")
    weights, hidden, inner = open_weights(source), spec.hidden_size, spec.intermediate_size
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    base = spec.rotary_frequencies[1] ** (-spec.head_dim / 2)
    for add, value in [
        (writer.add_context_length, spec.context),
        (writer.add_embedding_length, hidden),
        (writer.add_feed_forward_length, inner),
        (writer.add_block_count, spec.num_layers),
        (writer.add_head_count, spec.heads),
        (writer.add_head_count_kv, spec.kv_heads),
        (writer.add_key_length, spec.head_dim),
        (writer.add_value_length, spec.head_dim),
        (writer.add_rope_dimension_count, spec.head_dim),
        (writer.add_rope_freq_base, base),
        (writer.add_layer_norm_rms_eps, spec.eps),
        (writer.add_vocab_size, spec.vocab_size),
        (writer.add_tokenizer_model, "none"),
    ]:
        add(value)

    def read(name: str, *shape: int) -> Tensor:
        return weights.tensor(f"{weights.prefix}{name}.weight", *shape)

    def write(name: str, tensor: Tensor) -> None:
        kind = dtype if tensor.dim() == 2 else "float32"
        raw = tensor.to(getattr(torch, kind)).contiguous().view(torch.uint8).numpy()
        writer.add_tensor(f"{name}.weight", raw, raw_dtype=gguf.GGMLQuantizationType[KINDS[kind]])

    def paired(matrix: Tensor) -> Tensor:
        """llama.cpp rotates neighbouring dimensions, where transformers pairs the two halves of a head."""
        return matrix.view(-1, 2, spec.head_dim // 2, hidden).transpose(1, 2).flatten(0, 2)

    slowing = base ** (-torch.arange(0, spec.head_dim, 2) / spec.head_dim) / torch.tensor(spec.rotary_frequencies)
    if (slowing - 1).abs().max() > 1e-3:
        write("rope_freqs", slowing)
    write("token_embd", read("embed_tokens", spec.vocab_size, hidden))
    write("output_norm", read("norm", hidden))
    if "lm_head.weight" in weights.names:
        write("output", weights.tensor("lm_head.weight", spec.vocab_size, hidden))
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    for layer in range(spec.num_layers):
        for theirs, ours, *shape in [
            ("attn_norm", "input_layernorm", hidden),
            ("attn_q", "self_attn.q_proj", queries, hidden),
            ("attn_k", "self_attn.k_proj", keys, hidden),
            ("attn_v", "self_attn.v_proj", keys, hidden),
            ("attn_output", "self_attn.o_proj", hidden, queries),
            ("ffn_norm", "post_attention_layernorm", hidden),
            ("ffn_gate", "mlp.gate_proj", inner, hidden),
            ("ffn_up", "mlp.up_proj", inner, hidden),
            ("ffn_down", "mlp.down_proj", hidden, inner),
        ]:
            tensor = read(f"layers.{layer}.{ours}", *shape)  # type: ignore[arg-type]
            write(f"blk.{layer}.{theirs}", paired(tensor) if theirs in ("attn_q", "attn_k") else tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
