"""Builds the JSON report that `report=` writes."""

from copy import deepcopy
from typing import Any

from spd.engine.core.totals import REPORT_VERSION
from spd.engine.requests import params
from spd.engine.runtime.pipeline import Pipeline


def make_report(pipeline: Pipeline, sampling: dict[str, Any]) -> dict[str, Any]:
    """Returns the totals since the pipeline started, together with the settings in force."""
    plan, method = pipeline.plan, pipeline.method
    settings = {
        "model": pipeline.config.model,
        "revision": plan.source.revision,
        "device": plan.device,
        "dtype": plan.dtype,
        "quantization": plan.quantization or plan.spec.quantised,
        "adapter": plan.source.adapter,
        "kernels": pipeline.kernels,
        "max_batch": pipeline.size.states - 1,
        "max_rows": plan.max_rows,
        "max_context": pipeline.size.context,
        "pipeline": {
            "stages": len(plan.split),
            "layers": plan.split,
            "tensor_parallel": plan.shards,
            "dedicated_head": plan.dedicated_head,
            "transport": pipeline.transport,
        },
        "cache": {"prefix": pipeline.size.shares_prefixes, "dtype": "fp8" if plan.spec.fp8_cache else plan.dtype},
        "speculation": method.settings(),
        "sampling": params.resolve(pipeline.maker.defaults, sampling),
    }
    return {
        "version": REPORT_VERSION,
        **pipeline.totals.figures(len(plan.split)),
        "measured_speedup": pipeline.gain.speedup if pipeline.gain else None,
        "load_seconds": pipeline.load_seconds,
        "lossless": method.lossless,
        **deepcopy(method.figures),
        "settings": settings,
    }
