"""Prometheus metrics. They are worked out when asked for, so they cost a token next to nothing."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from samewise.contracts.messages import Stats
from samewise.engine import Frontend
from samewise.engine.latency import BOUNDS, Latencies


def render_metrics(frontend: Frontend, stats: Stats) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(frontend, stats))
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, frontend: Frontend, stats: Stats) -> None:
        self._frontend = frontend
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats, frontend = self._stats, self._frontend
        yield _histogram(
            "time_to_first_token", "Wait for a first token", frontend.first_token_times
        )
        yield _histogram(
            "inter_token_latency", "Wait for a later token", frontend.inter_token_times
        )
        for name, meaning, count in [
            ("prompt_tokens", "Prompt tokens", stats.prompt_tokens),
            ("cached_tokens", "Prompt tokens found in the cache", stats.cached_tokens),
            ("generation_tokens", "Tokens generated", stats.generated_tokens),
            ("preemptions", "Requests set back for lack of cache", stats.preemptions),
            ("steps", "Forward passes", stats.steps),
            ("spec_verify_steps", "Steps of speculating requests", stats.verify_steps),
            ("spec_verified_tokens", "Tokens that those steps gave", stats.verified_tokens),
        ]:
            yield CounterMetricFamily(f"samewise_{name}", meaning, count)
        hit_rate = stats.cached_tokens / max(stats.prompt_tokens, 1)
        accept_length = stats.verified_tokens / max(stats.verify_steps, 1)
        for name, meaning, value in [
            ("running_requests", "Sequences being generated", stats.running),
            ("queued_requests", "Sequences waiting", stats.waiting),
            ("cache_hit_rate", "Share of prompt tokens found in the cache so far", hit_rate),
            ("spec_accept_length", "Tokens per speculating step so far", accept_length),
        ]:
            yield GaugeMetricFamily(f"samewise_{name}", meaning, value)
        usage = GaugeMetricFamily(
            "samewise_cache_usage", "Share of each pool in each state", labels=["pool", "state"]
        )
        for pool, total in stats.total.items():
            cached = stats.evictable.get(pool, 0)
            usage.add_metric([pool, "in_use"], (total - stats.free[pool] - cached) / max(total, 1))
            usage.add_metric([pool, "cached"], cached / max(total, 1))
        yield usage


def _histogram(name: str, meaning: str, latencies: Latencies) -> Metric:
    buckets = list(zip([*map(str, BOUNDS), "+Inf"], accumulate(latencies.counts), strict=True))
    return HistogramMetricFamily(f"samewise_{name}_seconds", meaning, buckets, latencies.seconds)
