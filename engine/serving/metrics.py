"""The server's Prometheus metrics. Where vLLM has the same one, the name after the prefix is vLLM's."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from spd.engine.serving.client import Client

# Each metric's name, its key among the engine's counts, and its help.
GAUGES = [
    ("num_requests_running", "running", "Samples in the batch."),
    ("num_requests_waiting", "waiting", "Samples that wait for a place in the batch."),
    ("kv_cache_usage_perc", "cache_share", "The share of the KV cache's blocks that samples hold, from 0 to 1."),
]
COUNTERS = [
    ("generation_tokens", "tokens_so_far", "Generated tokens."),
    ("prompt_tokens", "prompt_tokens", "Prompt tokens of finished requests."),
    ("prefix_cache_hits", "cached_tokens", "Prompt tokens of finished requests that were not computed."),
    ("spec_decode_num_draft_tokens", "drafted", "Positions at which a draft was verified."),
    ("spec_decode_num_accepted_tokens", "accepted", "Positions at which a draft passed."),
    ("num_preemptions", "preemptions", "Times that a sample gave up its KV cache."),
]
SECONDS = [0.01 * 2**power for power in range(19)]


class Metrics(Collector):
    def __init__(self, client: Client) -> None:
        self._client, self.registry = client, CollectorRegistry()
        self.registry.register(self)
        self.requests = Counter(
            "spd:requests", "Accepted requests, by how they ended.", ["outcome"], registry=self.registry
        )
        self.latency = self._histogram("e2e_request_latency_seconds", "From a request's arrival to its last token.")
        self.first_token = self._histogram("time_to_first_token_seconds", "From a stream's arrival to its first token.")

    def _histogram(self, name: str, about: str) -> Histogram:
        return Histogram(f"spd:{name}", about, buckets=SECONDS, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        counts = self._client.counts
        yield from (GaugeMetricFamily(f"spd:{name}", about, counts.get(key, 0)) for name, key, about in GAUGES)
        yield from (CounterMetricFamily(f"spd:{name}", about, counts.get(key, 0)) for name, key, about in COUNTERS)
