"""Top-k and top-p without sorting.

A token's depth is how far its tempered score lies below the best. Lists of depths end with a
vector of infinities, so loops need no special last turn.
"""

import math

from numba.types import float32

from samewise.ops.cpu.arguments import Floats, Ints
from samewise.ops.cpu.compiler import helper
from samewise.ops.cpu.functions import LOG2_E, exp2
from samewise.ops.cpu.vectors import (
    LANES,
    lane_bits,
    load,
    lowest_bit,
    max_lanes,
    maximum,
    minimum,
    select,
    splat,
    store,
    sum_lanes,
)

_FIRST_PIVOT = 8  # most of the mass, and few of the tokens, lie above this depth


@helper
def mass(depths: Floats, count: int) -> float:
    total = splat(0)
    for at in range(0, count, LANES):
        total += exp2(load(depths + at) * -LOG2_E)
    return sum_lanes(total)


@helper
def keep_between(
    depths: Floats, count: int, low: float, high: float, kept: Floats, places: Ints
) -> int:
    """Copy the depths from `low` to `high`, and where each stood. `kept` may be `depths`."""
    found = 0
    for at in range(0, count, LANES):
        part = load(depths + at)
        bits = lane_bits((part >= low) & (part <= high) & (part < math.inf))
        while bits:
            place = at + lowest_bit(bits)
            kept[found], places[found] = depths[place], place
            found, bits = found + 1, bits & (bits - 1)
    store(kept + found, splat(math.inf))
    return found


@helper
def depth_reaching(
    depths: Floats, count: int, target: float, by_mass: bool, spare: Floats, spare_places: Ints
) -> float:
    """The least depth down to which the tokens' number, or their mass, reaches `target`.

    It bisects, and moves the tokens still in question to `spare` whenever few are left.
    """
    low, high = float32(0), float32(math.inf)
    reached, undecided = 0.0, count
    while low < high:
        pivot = float32(min(low / 2 + high / 2, 2 * low + _FIRST_PIVOT))
        pivot = pivot if low <= pivot < high else low
        numbers, masses, last, following = splat(0), splat(0), splat(low), splat(math.inf)
        for at in range(0, count, LANES):
            part = load(depths + at)
            inside = (part >= low) & (part <= pivot)
            numbers = select(inside, numbers + 1, numbers)
            last = select(inside, maximum(last, part), last)
            following = select(part > pivot, minimum(following, part), following)
            if by_mass:
                masses += select(inside, exp2(part * -LOG2_E), 0)
        number = int(sum_lanes(numbers))
        measure = sum_lanes(masses) if by_mass else number
        if reached + measure >= target:
            high, undecided = max_lanes(last), number
        else:
            low, undecided, reached = -max_lanes(-following), undecided - number, reached + measure
        if 8 * undecided < count:
            depths, count = spare, keep_between(depths, count, low, high, spare, spare_places)
    return high
