"""Finds a span of one head's keys and values for attention, and multiplies by them.

A span is `SPAN` positions, counted from the start of the sequence. The part of it that is read is
handed around as a table of addresses in the order of reading: its groups' keys, their values, and
the first keys of the span that follows. So the tiles can fetch `VECTORS` entries ahead.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import cache

from numba.types import uint8

from samewise.ops.cpu.arguments import Bytes, Ints, Longs
from samewise.ops.cpu.cache import Store, head_at, number_type
from samewise.ops.cpu.compiler import helper
from samewise.ops.cpu.staging import Staged, loop, primitive, when
from samewise.ops.cpu.tile import HEIGHT, PANEL, VECTORS, Element, Sums, emit_tile, multiply_step
from samewise.ops.cpu.vectors import (
    LANES,
    address_of,
    bitcast,
    join,
    load,
    pointer_to,
    prefetch,
    shuffle,
    store,
)

SPAN = 256
SCORES = SPAN + PANEL  # from one query's scores to the next's: the last tile may run over
TABLE = 2 * (SPAN // LANES + VECTORS)


@helper
def group_count(first: int, end: int) -> int:
    return (end - 1) // LANES - first // LANES + 1


@helper
def find_span(cache: Store, pages: Ints, head: int, first: int, end: int, table: Longs) -> None:
    """List the keys and then the values of the groups with positions `first` to `end`."""
    count, (page, offset) = group_count(first, end), divmod(first - first % LANES, cache.page_size)
    for group in range(count):
        keys = address_of(head_at(cache, pages[page] * cache.page_size + offset, head))
        table[group], table[count + group] = keys, keys + cache.key_bytes
        offset += LANES if cache.group == LANES else 0  # otherwise `repair` finds each token
        if offset == cache.page_size:
            page, offset = page + 1, 0


@cache
def span_repairer(element: Element, value_in_key: bool) -> Callable[..., None]:
    """A helper that copies, to `spare`, each group that a tile could not read where it lies."""
    word, pair, number = element.word, element.pair, number_type(element)
    word_bytes, number_bits = word.bitwidth // 8, number.bitwidth

    @helper
    def collect(cache: Store, token: Bytes, lane: int, keys: Bytes, values: Bytes) -> None:
        for at in range(cache.key_bytes // word_bytes):
            bitcast(keys, word)[at * LANES + lane] = bitcast(token, word)[at]
        if not value_in_key:
            target = bitcast(values, number) + (lane - lane % pair) * cache.value_size
            for at in range(cache.value_size):
                target[at * pair + lane % pair] = bitcast(token + cache.key_bytes, number)[at]

    @primitive
    def transpose(keys: Staged, values: Staged, size: Staged, count: Staged) -> None:
        """From `LANES` channels of a group's keys to `count` of the `size` of its values."""
        if not value_in_key:
            return
        parts = [bitcast(keys, word) + at * LANES for at in range(LANES // pair)]
        block = bitcast(join([load(part) for part in parts]), number)
        for step in range(LANES // pair):
            tokens = range(step * pair, (step + 1) * pair)
            lanes = [
                (c // pair * LANES + t) * pair + c % pair for c in range(LANES) for t in tokens
            ]
            store(
                bitcast(values, word) + step * size,
                bitcast(shuffle(block, block, lanes), word),
                count,
            )

    @helper
    def blank(source: Bytes, target: Bytes, size: int, first: int, end: int) -> None:
        """Zero the values of other tokens than `first` to `end`: 0 times a stale NaN is NaN."""
        for step in range(LANES // pair):
            mask = 0
            for half in range(pair):
                if first <= step * pair + half < end:
                    mask |= ((1 << number_bits) - 1) << half * number_bits
            for at in range(0, size, LANES):
                kept = load(bitcast(source, word) + (step * size + at)) & mask
                store(bitcast(target, word) + (step * size + at), kept, size - at)

    @helper
    def repair(
        cache: Store, pages: Ints, head: int, first: int, end: int, table: Longs, spare: Bytes
    ) -> None:
        size, key_bytes = cache.value_size, cache.key_bytes * (LANES // cache.group)
        count = group_count(first, end)
        if cache.group == LANES and not value_in_key and first % LANES == end % LANES == 0:
            return
        for group in range(count):
            start = first - first % LANES + group * LANES
            keys = spare + group * (key_bytes + size * LANES * number_bits // 8)
            values = keys + key_bytes
            if cache.group == 1:
                for position in range(max(start, first), min(start + LANES, end)):
                    page, offset = divmod(position, cache.page_size)
                    token = head_at(cache, pages[page] * cache.page_size + offset, head)
                    collect(cache, token, position - start, keys, values)
                table[group], table[count + group] = address_of(keys), address_of(values)
            if value_in_key:
                for at in range(0, size, LANES):
                    channel = cache.key_size - size + at
                    source = pointer_to(table[group], number) + channel * LANES
                    transpose(source, values + at * word_bytes, size, size - at)
                table[count + group] = address_of(values)
            if start < first or start + LANES > end:
                source_values = pointer_to(table[count + group], uint8)
                blank(source_values, values, size, first - start, end - start)
                table[count + group] = address_of(values)

    return repair


def _fetching_once(sums: Sums, top: Staged) -> Iterator[Callable[[Iterable[Staged]], object]]:
    """Emits a full tile's loop twice: after the first tile, whose `top` is 0, it need not fetch."""
    full = len(sums) == HEIGHT
    with when(top == 0) if full else nullcontext():
        yield lambda places: [prefetch(place) for place in places]
    if full:
        with when(top > 0):
            yield lambda places: None


@cache
def span_products(element: Element) -> tuple[Callable[..., None], Callable[..., None]]:
    word, pair = element.word, element.pair

    @primitive
    def times_keys(rows, queries, stride, table, size, out, top):  # type: ignore[no-untyped-def]
        """The scores of the table's first `VECTORS` entries, in rows of `SCORES`."""

        def accumulate(sums: Sums, vectors: range) -> None:
            starts = [queries + row * stride for row in range(len(sums))]
            now, later = (
                [pointer_to(table[by + at], word) for at in vectors] for by in (0, VECTORS)
            )
            for fetch in _fetching_once(sums, top):
                for step in loop(0, (size + (pair - 1)) // pair):
                    multiply_step(element, sums, starts, step, [at + step * LANES for at in now])
                    fetch(at + step * LANES for at in later)

        emit_tile(rows, out, SCORES, accumulate)

    @primitive
    def times_values(rows, shares, table, count, size, channel, out, stride, top):  # type: ignore[no-untyped-def]
        """`PANEL` channels of the table's first `count` entries, weighted by rows of `SPAN`."""

        def accumulate(sums: Sums, vectors: range) -> None:
            for fetch in _fetching_once(sums, top):
                for group in loop(0, count):
                    starts = [shares + (row * SPAN + group * LANES) for row in range(len(sums))]
                    now, later = (pointer_to(table[group + by], word) for by in (0, VECTORS))
                    for step in loop(0, LANES // pair):
                        places = [step * size + channel + vector * LANES for vector in vectors]
                        multiply_step(element, sums, starts, step, [now + at for at in places])
                        fetch(later + at for at in places)

        emit_tile(rows, out + channel, stride, accumulate)

    return times_keys, times_values
