"""The text model of Qwen4-Exp: Qwen3.5's layers on gated streams, with sparse attention and n-gram embeddings."""

from dataclasses import replace
from itertools import count, islice
from math import ceil, isqrt
from typing import Any

from spd.stages.errors import InputError
from spd.stages.families import qwen3_5, refuse_settings
from spd.stages.mixers import DeltaSpec, Mixer, NgramSpec
from spd.stages.parts import RecordSpec, StreamSpec
from spd.stages.spec import ModelSpec

MODEL_TYPES = ["qwen4_exp", "qwen4_exp_text"]
GAMMA, LAYER_STEP = 0x9E3779B97F4A7C15, 10007


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    refuse_settings(config, hidden_act="silu")
    if config.indexer_budget is None:
        raise InputError("config.json lacks indexer_budget and the indexer's sizes. Repair it, or download it again.")
    spec = replace(
        qwen3_5.describe(config, qwen3_5.with_experts(config, spec)), normalise_experts=config.norm_topk_prob
    )
    spec = replace(spec, streams=StreamSpec(count=config.hc_count, rank=config.hc_lowrank))
    ratio, sizes = config.indexer_compress_ratio, {"width": config.indexer_head_dim, "heads": config.indexer_n_heads}
    keys = RecordSpec(**sizes, top=config.indexer_budget // ratio, ratio=ratio, rope=spec.attention.rope)

    def own(usual: Mixer) -> Mixer:
        if isinstance(usual, DeltaSpec):
            return replace(usual, sigmoid_gate=config.output_gate_type == "sigmoid")
        return replace(spec.attention, indexer=keys)

    ngrams = {layer - 1: _ngrams(config, index, spec.width) for index, layer in enumerate(config.ple_layer_ids)}
    return replace(spec, own_mixers=dict(enumerate(map(own, spec.mixers))), ngrams=ngrams)


def _ngrams(config: Any, index: int, width: int) -> NgramSpec:
    """Each hash of each layer takes the next prime as its size. The multipliers are odd, and overflow with no token."""
    length, hashes = config.ngram_size, (config.ngram_size - 1) * config.heads_per_ngram
    primes = (n for n in count(max(2, config.ngram_vocab_size_base)) if all(n % d for d in range(2, isqrt(n) + 1)))
    sizes, step = tuple(islice(primes, index * hashes, (index + 1) * hashes)), config.make_ngram_vocab_size_divisible_by
    draws = (_split_mix(config.seed + LAYER_STEP * index + GAMMA * (back + 2)) for back in range(length))
    separator = config.eos_token_id
    return NgramSpec(
        multipliers=tuple(draw % ((2**63 - 1) // config.vocab_size // 2) * 2 + 1 for draw in draws),
        sizes=sizes,
        table_rows=ceil(sum(sizes) / step) * step,
        shards=config.split_ngram_parts,
        width=config.ple_embed_dim,
        separator=separator[0] if isinstance(separator, list) else separator,
        history=RecordSpec(width=width, window=(config.ple_conv_kernel_size - 1) * length + 1),
        kernel=config.ple_conv_kernel_size,
    )


def _split_mix(state: int) -> int:
    """SplitMix64's output for this state."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state %= 2**64
        state = (state ^ state >> shift) * factor
    return state
