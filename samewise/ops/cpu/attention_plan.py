"""How a step's attention is cut into work items.

An item is a block of queries and one KV head. When a sequence has too few queries to occupy the
threads, it is split: each span of its keys is an item, and a second kernel merges their results.
"""

from typing import NamedTuple

from samewise.ops.cpu.arguments import Floats, Ints, Longs, Rows
from samewise.ops.cpu.cache import Store
from samewise.ops.cpu.compiler import helper
from samewise.ops.cpu.keyspans import SPAN

SPLIT_FLOATS = 4 << 20  # room for the spans' results; sequences beyond it are not split


class Attend(NamedTuple):
    sequences: Ints
    row_starts: Ints
    lengths: Ints
    page_starts: Ints
    pages: Ints
    q: Rows
    cache: Store
    sharing: int  # query heads for each KV head
    block: int  # rows of q in a work item
    behind: int  # how far a query sees
    beyond: int
    scale: float
    soft_cap: float
    sinks: Floats
    partial_size: int
    first_items: Longs  # [S + 1] among those of one KV head
    first_partials: Longs  # [S] where a split sequence's results go in `partials`, or -1
    partials: Floats
    out: Rows


@helper
def row_count(a: Attend, sequence: int) -> int:
    return a.row_starts[sequence + 1] - a.row_starts[sequence]


@helper
def _visible(a: Attend, sequence: int, first_row: int, end_row: int) -> tuple[int, int]:
    """The range of positions that some of a sequence's new rows see."""
    length = a.lengths[sequence]
    start = length - row_count(a, sequence)
    return max(start + first_row - a.behind, 0), min(start + end_row + a.beyond, length)


@helper
def span_count(a: Attend, sequence: int) -> int:
    first, end = _visible(a, sequence, 0, row_count(a, sequence))
    return (end - 1) // SPAN - first // SPAN + 1


def plan_attention(a: Attend, threads: int) -> int:
    items = used = 0
    for sequence in range(a.sequences[0]):
        rows, spans = row_count(a, sequence), span_count(a, sequence)
        needed = a.cache.heads * spans * rows * a.sharing * a.partial_size
        split = threads > 1 and 0 < rows <= a.block and spans > 1 and used + needed <= SPLIT_FLOATS
        a.first_items[sequence], a.first_partials[sequence] = items, used if split else -1
        items += spans if split else -(-rows // a.block)
        used += needed if split else 0
    a.first_items[a.sequences[0]] = items
    return items * a.cache.heads


@helper
def _sequence_of(a: Attend, item: int) -> int:
    low, high = 0, a.sequences[0]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if a.first_items[middle] <= item else (low, middle)
    return low


class Item(NamedTuple):
    sequence: int
    head: int
    first_row: int  # within the sequence
    end_row: int
    first: int  # the positions that it reads
    end: int
    partials: int  # where its results go in `Attend.partials`, or -1 if they are final


@helper
def find_item(a: Attend, item: int) -> Item:
    item, head = divmod(item, a.cache.heads)  # a page has its heads side by side
    sequence = _sequence_of(a, item)
    part, rows = item - a.first_items[sequence], row_count(a, sequence)
    if a.first_partials[sequence] < 0:
        first_row, end_row = part * a.block, min((part + 1) * a.block, rows)
        first, end = _visible(a, sequence, first_row, end_row)
        return Item(sequence, head, first_row, end_row, first, end, -1)
    first, end = _visible(a, sequence, 0, rows)
    base = (first // SPAN + part) * SPAN
    partials = (head * span_count(a, sequence) + part) * rows * a.sharing * a.partial_size
    partials += a.first_partials[sequence]
    return Item(sequence, head, 0, rows, max(first, base), min(end, base + SPAN), partials)


@helper
def locate_query(a: Attend, item: Item, query: int) -> tuple[int, int]:
    """Its row in the batch, and its head."""
    index, member = divmod(query, a.sharing)
    return a.row_starts[item.sequence] + item.first_row + index, item.head * a.sharing + member


@helper
def visible_columns(
    a: Attend, item: Item, first_row: int, end_row: int, base: int
) -> tuple[int, int]:
    """What those rows see of the span at `base`."""
    first, end = _visible(a, item.sequence, first_row, end_row)
    return min(max(first - base, 0), SPAN), max(min(end - base, SPAN), 0)


def plan_merge(a: Attend, threads: int) -> int:
    for sequence in range(a.sequences[0]):
        if a.first_partials[sequence] >= 0:
            return a.sequences[0] * a.cache.heads
    return 0
