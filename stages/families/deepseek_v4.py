"""DeepSeek-V4: several streams, attention over pooled groups, and experts that the first layers choose by the token."""

from dataclasses import replace
from typing import Any

from spd.stages.families import limited_gate, refuse_settings
from spd.stages.mixers import CompressedSpec, Mixer
from spd.stages.parts import RecordSpec, StreamSpec
from spd.stages.rotary import rotary_from_config
from spd.stages.spec import ModelSpec

MODEL_TYPES = ["deepseek_v4"]


def usual_layer(config: Any) -> tuple[Any, str]:
    return config, "main"


def describe(config: Any, spec: ModelSpec) -> ModelSpec:
    refuse_settings(config, scoring_func="sqrtsoftplus", mlp_bias=False, n_shared_experts=1, num_key_value_heads=1)
    pooling = rotary_from_config(config, spec.head_dim, "compress").rope

    def mixer(kind: str) -> Mixer:
        rope, is_sparse = spec.attention.rope if kind == "sliding_attention" else pooling, "sparse" in kind

        def records(width: int, heads: int, **others: Any) -> RecordSpec:
            first = width - 2 * len(rope[0])
            return RecordSpec(width=width, heads=heads, rope=rope, rotated_from=first, interleaved=True, **others)

        groups = {"ratio": config.compress_rates.get(kind), "weighted": True, "overlaps": is_sparse}
        keys = records(config.index_head_dim, config.index_n_heads, top=config.index_topk, **groups)
        return CompressedSpec(
            query_rank=config.q_lora_rank,
            output_groups=config.o_groups,
            output_rank=config.o_lora_rank,
            latest=records(spec.head_dim, spec.heads, window=config.sliding_window),
            pooled=None if kind == "sliding_attention" else records(spec.head_dim, spec.heads, **groups),
            indexer=keys if is_sparse else None,
        )

    return replace(
        spec,
        own_mixers=dict(enumerate(map(mixer, config.layer_types))),
        streams=StreamSpec(count=config.hc_mult, iterations=config.hc_sinkhorn_iters, eps=config.hc_eps),
        gate=limited_gate(config),
        expert_layers=list(range(spec.num_layers)),
        hashed_layers=[layer for layer, kind in enumerate(config.mlp_layer_types) if kind == "hash_moe"],
        experts=config.n_routed_experts,
        active_experts=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        shared_expert_size=config.moe_intermediate_size,
        shared_expert_gated=False,
        sigmoid_routing=True,
        softplus_scores=True,
        expert_scale=config.routed_scaling_factor,
    )
