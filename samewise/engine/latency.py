"""A histogram that is cheap enough to update for every token."""

from bisect import bisect_left

BOUNDS = tuple(round(10**power * step, 4) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5))


class Latencies:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.seconds = 0.0

    def add(self, seconds: float, tokens: int = 1) -> None:
        """Record a wait that `tokens` tokens shared."""
        self.counts[bisect_left(BOUNDS, seconds / tokens)] += tokens
        self.seconds += seconds
