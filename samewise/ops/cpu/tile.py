"""The register tile, under every matrix product: a few rows times `PANEL` columns.

Each sum runs over the depth in order, in a lane of its own. So its bits do not depend on how many
rows share the tile, which is what makes a row's result the same in any batch.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from numba.types import float32, uint8, uint16, uint32

from samewise.ops.cpu.dots import e4m3_pairs
from samewise.ops.cpu.functions import from_e4m3
from samewise.ops.cpu.staging import Staged, Variable, lift, primitive, when
from samewise.ops.cpu.vectors import (
    HAS_BF16_DOT,
    LANES,
    SUM_VECTORS,
    bitcast,
    dot_bfloat16,
    fma,
    from_bfloat16,
    load,
    prefetch,
    select,
    splat,
    store,
    to_bfloat16,
)

HEIGHT = 6
VECTORS = 4
PANEL = VECTORS * LANES

Sums = list[list[Variable]]  # by row, then by vector of columns


def emit_tile(
    rows: Staged,
    out: Staged,
    stride: Staged,
    accumulate: Callable[[Sums, range], None],
    resume: Staged = None,
    height: int = HEIGHT,
    budget: int = SUM_VECTORS,
) -> None:
    """Write `rows` (1 to `height`) rows of `PANEL` floats, `stride` apart.

    `accumulate(sums, vectors)` adds the products of those vectors of the panel to float32 sums.
    It gets as many at a time as fit in `budget` vectors. They start from `out` if `resume` holds.
    """
    for count in range(1, height + 1):
        width = next((n for n in (4, 2) if n * count <= budget), 1)
        with when(rows == count):
            for first in range(0, VECTORS, width):
                vectors = range(first, first + width)
                places = [[out + (r * stride + v * LANES) for v in vectors] for r in range(count)]
                sums = [[Variable(splat(0.0)) for _ in row] for row in places]
                pairs = list(zip(chain(*places), chain(*sums), strict=True))
                if resume is not None:
                    with when(resume):
                        for place, total in pairs:
                            total.value = load(place)
                accumulate(sums, vectors)
                for place, total in pairs:
                    store(place, total.value)


# read(step, decode) gives a step's vectors of columns, where decode() would compute them.
Reader = Callable[[Staged, Callable[[], list[Staged]]], list[Staged]]


def decoding_once(turn: tuple[Staged, ...], first: Staged, vectors: range) -> Iterator[Reader]:
    """Emits the loop's body twice: the first tile keeps what it decodes, and the others read that.

    `turn` is (tile, tiles, spare memory), and `first` is the step at which they all start.
    """
    tile, tiles, spare = turn

    def places(step: Staged, pitch: Staged) -> list[Staged]:
        return [bitcast(spare, uint32) + ((step - first) * pitch + v * LANES) for v in vectors]

    def decode_and_keep(step: Staged, decode: Callable[[], list[Staged]]) -> list[Staged]:
        columns, pitch = decode(), select(tiles > 1, lift(PANEL), 0)  # a lone tile needs no room
        for place, column in zip(places(step, pitch), columns, strict=True):
            store(place, column)
        return columns

    with when(tile == 0):
        yield decode_and_keep
    with when(tile > 0):
        yield lambda step, _: [load(place) for place in places(step, PANEL)]


class Lookahead:
    """Fetches the (pointer, size) that is needed soon, spread over `ticks` calls of `tick`."""

    def __init__(self, ahead: tuple[Staged, Staged], ticks: Staged, lines: int) -> None:
        pointer, size = ahead
        self.pointer, self.lines = Variable(pointer), lines
        self.pace = (size + (lines * ticks - 1)) // (lines * ticks)

    def tick(self) -> None:
        for _ in range(self.lines):
            prefetch(self.pointer.value)
            self.pointer.value += self.pace


class Element(NamedTuple):
    """How the columns' side of a product is stored: `pair` steps of depth share a `word`."""

    word: Any
    pair: int
    widen: Callable[[Staged, int], Staged]  # a vector of words to its first or second floats

    @property
    def native(self) -> bool:
        return HAS_BF16_DOT and self.pair == 2

    @property
    def operand(self) -> Any:
        """The type in which the rows' side is prepared."""
        return uint16 if self.native else float32


def _widen_bfloat16(words: Staged, half: int) -> Staged:
    return bitcast(words & 0xFFFF0000 if half else words << 16, float32)


def _widen_e4m3(words: Staged, half: int) -> Staged:
    return from_e4m3(words >> 8 * half)


FLOAT32 = Element(uint32, 1, lambda words, _: bitcast(words, float32))
BFLOAT16 = Element(uint32, 2, _widen_bfloat16)
ELEMENTS = {  # by the dtypes of the rows and of the columns
    (torch.float32, torch.float32): FLOAT32,
    (torch.bfloat16, torch.bfloat16): BFLOAT16,
    (torch.float32, torch.float8_e4m3fn): Element(uint8, 1, _widen_e4m3),
    (torch.bfloat16, torch.float8_e4m3fn): Element(uint16, 2, _widen_e4m3),
}


def round_operand(element: Element) -> Callable[[Staged], Staged]:
    """The primitive that turns a float32 vector into `element.operand`s."""

    @primitive
    def rounded(x: Staged) -> Staged:
        if element.pair == 1:
            return x
        return to_bfloat16(x) if element.native else from_bfloat16(to_bfloat16(x))

    return rounded


def multiply_step(
    element: Element, sums: Sums, operands: list[Staged], step: Staged, columns: list[Staged]
) -> None:
    """Add one word of depth: word `step` of each row's operands times the vectors at `columns`."""
    if len(sums) < len(columns) and not element.native:  # a column at a time needs fewer registers
        for at, column in enumerate(columns):
            multiply_step(element, [[row[at]] for row in sums], operands, step, [column])
        return
    words = [load(bitcast(pointer, element.word)) for pointer in columns]
    if element.native:
        if element.word != uint32:
            words = [e4m3_pairs(pointer) for pointer in columns]
        rows = [bitcast(pointer, uint32) + step for pointer in operands]
        add_products(sums, rows, words, dot_bfloat16)
        return
    for half in range(element.pair):
        rows = [bitcast(pointer, float32) + (step * element.pair + half) for pointer in operands]
        floats = [element.widen(x, half) for x in words]
        add_products(sums, rows, floats, lambda total, a, b: fma(a, b, total))


def add_products(sums: Sums, rows: list[Staged], columns: list[Staged], add: Callable) -> None:
    for row_sums, pointer in zip(sums, rows, strict=True):
        spread = splat(pointer[0], pointer.dtype)
        for total, column in zip(row_sums, columns, strict=True):
            total.value = add(total.value, spread, column)
