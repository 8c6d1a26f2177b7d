"""Keys and values in the order that the tile reads them, and the kernel that writes them.

A page is a run of groups of `LANES` tokens. Each head of a group has its keys as
`[words of channels, LANES]` and then its values as `[words of tokens, channels]`. A page size that
is no multiple of `LANES` gives groups of one token, which attention has to rearrange as it reads.
"""

from functools import cache
from typing import Any, NamedTuple

from numba.types import Integer, float32, uint8
from torch import Tensor

from samewise.contracts.cache import TokenCache
from samewise.ops.batch import Batch, PageMap
from samewise.ops.cpu.arguments import Bytes, Floats, Ints, Rows, present, row
from samewise.ops.cpu.compiler import Kernel, helper
from samewise.ops.cpu.functions import to_e4m3
from samewise.ops.cpu.launcher import Launcher
from samewise.ops.cpu.memory import reserve_tensor, round_up
from samewise.ops.cpu.rowwise import (
    RowItems,
    Scaling,
    normalize,
    row_items,
    row_kernel,
    rows_of,
    scaling,
)
from samewise.ops.cpu.staging import Staged, primitive
from samewise.ops.cpu.tile import PANEL, Element
from samewise.ops.cpu.vectors import LANES, bitcast, load, store, to_bfloat16
from samewise.ops.specs import Norm, PagedCache


class Store(NamedTuple):
    """A `PagedCache`, for a kernel. Sizes in bytes are of one head of one group."""

    data: Bytes
    page_size: int
    group: int
    heads: int
    key_size: int
    value_size: int
    key_bytes: int
    head_bytes: int


def number_type(element: Element) -> Any:
    """The unsigned integer that holds one stored number."""
    return Integer.from_bitwidth(element.word.bitwidth // element.pair, signed=False)


def _describe(declared: TokenCache, page_size: int, element: Element, data: Tensor | None) -> Store:
    group = 1 if page_size % LANES else LANES
    channel_bytes = group * number_type(element).bitwidth // 8
    key_bytes = round_up(declared.key_size, element.pair) * channel_bytes
    value_bytes = 0 if declared.value_in_key else declared.value_size * channel_bytes
    sizes = declared.heads, declared.key_size, declared.value_size
    return Store(data, page_size, group, *sizes, key_bytes, key_bytes + value_bytes)


def store_of(cache: PagedCache, element: Element) -> Store:
    return _describe(cache.declared, cache.page_size, element, cache.keys)


def page_map(cache: PagedCache, batch: Batch) -> PageMap:
    return batch.window if cache.declared.window else batch.full


def new_cache(declared: TokenCache, pages: int, page_size: int, element: Element) -> PagedCache:
    """`keys` holds the values too."""
    if declared.value_in_key and (declared.key_size - declared.value_size) % element.pair:
        raise ValueError("a value inside a key must start at an even channel")
    layout = _describe(declared, page_size, element, None)
    size = pages * page_size // layout.group * layout.heads * layout.head_bytes
    slack = layout.head_bytes + 4 * PANEL  # tiles read on, into columns that go unused
    data = reserve_tensor(size + slack)[:size].view(pages, -1)
    return PagedCache(declared, page_size, data, None)


@helper
def head_at(cache: Store, slot: int, head: int) -> Bytes:
    """One head's keys and values, in the group that has `slot`."""
    group = slot if cache.group == 1 else slot // LANES
    return cache.data + (group * cache.heads + head) * cache.head_bytes


class _Rotate(NamedTuple):
    items: RowItems
    q: Rows
    k: Rows
    v: Rows
    angles: Rows
    q_norm: Scaling
    k_norm: Scaling
    cache: Store
    slots: Ints
    out: Rows


def rotate_and_cache(
    launcher: Launcher,
    element: Element,
    qkv: tuple[Tensor | None, Tensor | None, Tensor | None],
    angles: Tensor | None,
    cache: PagedCache,
    batch: Batch,
    norms: tuple[Norm | None, Norm | None],
) -> Tensor | None:
    q, k, v = qkv
    given = [part for part in qkv if part is not None]
    out = None if q is None else launcher.empty(*q.shape)
    items = row_items(launcher, given[0], 4 * sum(part.shape[1] for part in given))
    where = store_of(cache, element), page_map(cache, batch).slots
    arguments = _Rotate(items, q, k, v, angles, scaling(norms[0]), scaling(norms[1]), *where, out)
    launcher.launch(_rotate_kernel(element), arguments)
    return out


@helper
def _turn(a: _Rotate, x: Rows, norm: Scaling, index: int, out: Floats) -> None:
    source, size, half = row(x, index), a.cache.key_size, a.angles.width // 2
    if present(norm.weight):
        normalize(norm, source, x.width, out)
        source = out
    cosines = row(a.angles, index)
    for head in range(x.width // size):
        before, after = source + head * size, out + head * size
        for at in range(0, half, LANES):
            count = half - at
            cos, sin = load(cosines + at, count), load(cosines + (half + at), count)
            first, second = load(before + at, count), load(before + (half + at), count)
            store(after + at, first * cos - second * sin, count)
            store(after + (half + at), second * cos + first * sin, count)
        for at in range(2 * half, size, LANES):
            store(after + at, load(before + at, size - at), size - at)


@cache
def _rotate_kernel(element: Element) -> Kernel:
    word, pair, number = element.word, element.pair, number_type(element)

    @primitive
    def narrow(x: Staged) -> Staged:
        if number == uint8:
            return to_e4m3(x)
        return to_bfloat16(x) if pair == 2 else bitcast(x, number)

    @helper
    def encode(x: Floats, size: int, out: Bytes) -> None:
        for at in range(0, size, LANES):
            store(bitcast(out, number) + at, narrow(load(x + at, size - at)))

    def rotate(a: _Rotate, item: int, scratch: Bytes) -> None:
        cache, group = a.cache, a.cache.group
        turned, encoded = bitcast(scratch, float32), scratch + 4 * a.k.width
        for index in rows_of(a.items, item):
            if present(a.q):
                _turn(a, a.q, a.q_norm, index, row(a.out, index))
            if not present(a.k):
                continue
            _turn(a, a.k, a.k_norm, index, turned)
            token, spread = a.slots[index] & (group - 1), min(pair, group)
            for head in range(cache.heads):
                keys = head_at(cache, a.slots[index], head)
                encode(turned + head * cache.key_size, cache.key_size, encoded)
                for at in range(-(-cache.key_size // pair)):
                    bitcast(keys, word)[at * group + token] = bitcast(encoded, word)[at]
                if present(a.v):
                    encode(row(a.v, index) + head * cache.value_size, cache.value_size, encoded)
                    values = bitcast(keys + cache.key_bytes, number)
                    values += (token - token % pair) * cache.value_size + token % pair
                    for at in range(cache.value_size):
                        values[at * spread] = bitcast(encoded, number)[at]

    return row_kernel(rotate)
