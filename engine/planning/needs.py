"""Estimates the memory that each rank needs for its weights, and for each token and request in its caches."""

from dataclasses import dataclass

import torch

from spd.engine.planning.plan import Plan
from spd.engine.planning.topology import Topology
from spd.speculation.method import Method
from spd.stages.shards import Shards
from spd.stages.spec import ModelSpec


@dataclass
class MemoryNeeds:
    """The bytes that one rank needs for its weights, per token of KV cache, and per request of recurrent state."""

    weights: int  # This includes what layers keep for the spare slots, which is fixed too.
    per_token: int
    per_request: int
    per_window_token: int = 0  # the part of `per_token` that belongs to the target's sliding-window layers


def rank_needs(plan: Plan, method: Method) -> list[MemoryNeeds]:
    item = getattr(torch, plan.dtype).itemsize

    def of_layers(spec: ModelSpec, layers: range, other_bytes: int, other_caches: int = 0) -> MemoryNeeds:
        mixers = spec.mixers_in(layers)
        other_bytes += spec.host_bytes(layers, item) if plan.device == "cpu" else 0
        branches = spare_slots(plan, method) * sum(mixer.branch_bytes(item) for mixer in mixers)
        return MemoryNeeds(
            weights=sum(spec.layer_bytes(layer, item) for layer in layers) + other_bytes + branches,
            per_token=sum(mixer.token_bytes(item) for mixer in mixers + other_caches * [spec.attention]),
            per_request=sum(mixer.request_bytes(item, lookahead(plan, method)) for mixer in mixers),
            per_window_token=sum(mixer.window_bytes(item) for mixer in mixers),
        )

    spec, needs = plan.spec, []
    topology = Topology(plan.split, plan.dedicated_head, (), plan.shards)
    for rank, (stage, shard) in enumerate(topology.coordinates):
        is_driver, has_layers = rank == topology.driver, stage < topology.stages
        drafter_parameters = method.needs.stored_parameters if is_driver else 0
        drafter_caches = method.needs.cached_layers if is_driver else 0
        # Stage 0 and a drafter with weights need the embedding, and the driver's stage needs the LM head.
        own = spec.share(Shards(shard, plan.shards)) if has_layers else spec
        embeds = stage == 0 or (drafter_parameters > 0 and own is spec)
        tables = own.table_bytes(item, embeds, is_driver or rank in topology.followers)
        tables += spec.table_bytes(item) if drafter_parameters and own is not spec else 0
        layers = topology.layers[stage] if has_layers else range(0)
        needs.append(of_layers(own, layers, tables + drafter_parameters * item, drafter_caches))
    for model in method.needs.models:
        whole = of_layers(model, range(model.num_layers), model.table_bytes(item))
        needs[-1].weights += whole.weights
        needs[-1].per_token += whole.per_token
        needs[-1].per_request += whole.per_request
    return needs


def spare_slots(plan: Plan, method: Method) -> int:
    return method.spare_slots(len(plan.split), plan.max_rows, plan.decode_rows)


def lookahead(plan: Plan, method: Method) -> int:
    """The most positions that a sequence can have sent beyond the last ones that it committed."""
    return 1 if method.name == "none" else (len(plan.split) + 1) * method.widest
