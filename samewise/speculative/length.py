"""How many tokens to draft: as many as are expected to save more time than they cost."""

from collections import deque
from collections.abc import Iterable
from itertools import islice
from statistics import median_low

MIN_CHANCE = 0.05  # costs are too noisy to show whether a longer shot pays
CAUTION = 1.25  # chances are estimates, so a row must promise this much more than it costs
WARM_UP = 3  # the first calls of a kind compile and record, so fewer samples say nothing


class Recent:
    """The median of a noisy measurement."""

    def __init__(self, size: int = 15) -> None:
        self._samples: deque[float] = deque(maxlen=size)

    def add(self, sample: float) -> None:
        self._samples.append(sample)

    def median(self, default: float = 0.0) -> float:
        return median_low(self._samples) if len(self._samples) >= WARM_UP else default


class Timing:
    """The seconds that a call takes for a number of rows, under the present load."""

    def __init__(self) -> None:
        self._calls: deque[tuple[int, float]] = deque(maxlen=8)
        self._slopes = Recent(31)

    def add(self, rows: int, seconds: float) -> None:
        # Neighbouring calls have about the same contexts, so they differ by the rows alone.
        if self._calls and rows != self._calls[-1][0]:
            last_rows, last_seconds = self._calls[-1]
            self._slopes.add((seconds - last_seconds) / (rows - last_rows))
        self._calls.append((rows, seconds))

    def estimate(self, rows: int) -> tuple[float, float]:
        """The seconds for `rows` rows, and for each row more. Both are 0 until they are known."""
        if len(self._calls) < WARM_UP:
            return 0.0, 0.0
        near, seconds = min(self._calls, key=lambda call: (abs(call[0] - rows), call[1]))
        average = seconds / near
        per_row = min(max(self._slopes.median(default=average / 10), 0.0), average)
        return seconds + per_row * (rows - near), per_row


class Acceptance:
    """The recent share of a draft model's proposals that were right, given those before them."""

    def __init__(self, overall: "Acceptance | None" = None) -> None:
        """One request's record leans on the `overall` one while it is short."""
        self._overall = overall
        self._memory = 0.9 if overall else 0.97
        self._right = self._tried = 0.0

    def add(self, proposed: int, accepted: int) -> None:
        self._right = self._right * self._memory + accepted
        self._tried = self._tried * self._memory + min(proposed, accepted + 1)
        if self._overall:
            self._overall.add(proposed, accepted)

    def rate(self) -> float:
        prior, weight = (self._overall.rate(), 8) if self._overall else (0.7, 4)
        return (self._right + prior * weight) / (self._tried + weight)


def list_chances(rates: Iterable[float], limit: int, least: float) -> list[float]:
    """The chance that each proposal is accepted, for as long as it is above `least`."""
    chances, chance = [], 1.0
    for rate in islice(rates, limit):
        chance *= rate
        if chance <= least:
            break
        chances.append(chance)
    return chances


def choose_lengths(
    chances: list[list[float]], speed: float, seconds: float, per_row: float, per_draft: float
) -> tuple[list[int], float]:
    """Draft lengths, and the tokens that they gain over what their time would have produced.

    A plain step makes `speed` tokens a second and takes `seconds`. Each proposal adds `per_row`
    seconds, and each request that drafts adds `per_draft`.
    """
    # A row must earn what its time would earn otherwise, which drafting itself raises.
    tokens = speed * seconds + sum(map(sum, chances))
    spent = seconds + per_row * sum(map(len, chances)) + per_draft * len(chances)
    least = per_row * max(CAUTION * speed, tokens / spent)
    lengths, total = [], 0.0
    for draft in chances:
        kept = [chance for chance in draft if chance > least]
        gain = sum(kept) - speed * (per_row * len(kept) + per_draft)
        lengths.append(len(kept) if gain > 0 else 0)
        total += max(gain, 0.0)
    return lengths, total
