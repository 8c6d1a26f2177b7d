"""Reads the matrices of a checkpoint that was published in low precision, without decoding them."""

from math import gcd

import torch
from msgspec.structs import replace
from torch import Tensor

from samewise.contracts.errors import ConfigError
from samewise.contracts.published import SMALLEST_BLOCK, Published
from samewise.contracts.schemes import Scheme
from samewise.models.modules import Index, Stored
from samewise.models.tensors import Tensors
from samewise.ops.weights import Weight

_SCALE_SUFFIXES = {"fp8": "_scale_inv", "mxfp4": "_scales", "compressed-tensors": "_scale"}
_CODE_DTYPES = {
    "int8": torch.int8,
    "e4m3": torch.float8_e4m3fn,
    "int4": torch.int32,
    "e2m1": torch.uint8,
}


class EncodedFiles:
    def __init__(self, published: Published) -> None:
        self.scheme = published.scheme
        self.block_rows = published.block_rows
        self.scale_suffix = _SCALE_SUFFIXES[published.method]

    def holds(self, tensors: Tensors, stored: Stored) -> bool:
        return stored.name + self.scale_suffix in tensors

    def read(self, tensors: Tensors, stored: Stored, index: Index) -> Weight:
        *expert, row_slice, column_slice = index
        assert isinstance(row_slice, slice) and isinstance(column_slice, slice)
        rows, columns = range(stored.shape[-2])[row_slice], range(stored.shape[-1])[column_slice]
        scheme = self._scheme_of_share(stored, columns)
        codes = self._read_codes(tensors, stored, (*expert, row_slice))
        scales = self._read_scales(tensors, stored, tuple(expert), rows)
        if scheme.weight_block:
            starts = torch.arange(columns.start, columns.stop, scheme.weight_block)
            scales = scales[:, starts // self.scheme.weight_block]
        share = slice(columns.start * scheme.bits // 8, columns.stop * scheme.bits // 8)
        return Weight(codes[:, share], scales, scheme)

    def _scheme_of_share(self, stored: Stored, columns: range) -> Scheme:
        """Where ranks divide a block between them, smaller blocks repeat its scale."""
        scheme = self.scheme
        if len(columns) == stored.shape[-1]:
            return scheme
        block = gcd(scheme.weight_block, columns.start, columns.stop) if scheme.weight_block else 0
        if 0 < block < SMALLEST_BLOCK or gcd(columns.start, columns.stop) * scheme.bits % 8:
            raise ConfigError(
                f"--tp-size leaves {len(columns)} input channels of {stored.name} to each rank, "
                f"but {scheme.name} needs a multiple of {SMALLEST_BLOCK}. Choose another size, or "
                "convert those modules to int8 with --quantization-rules."
            )
        if not block:
            return scheme
        return replace(
            scheme, weight_block=block, activation_block=scheme.activation_block and block
        )

    def _read_codes(self, tensors: Tensors, stored: Stored, index: Index) -> Tensor:
        name, code = stored.name, self.scheme.weight_format
        *leading, channels = stored.shape
        if code == "e2m1":
            codes = tensors.read(f"{name}_blocks", (*leading, channels // 32, 16), index).flatten(1)
        elif code == "int4":  # eight to a word from the low bits up, which is our order of bytes
            codes = tensors.read(f"{name}_packed", (*leading, -(-channels // 8)), index)
        else:
            codes = tensors.read(name, stored.shape, index)
        if codes.dtype != _CODE_DTYPES[code]:
            raise ConfigError(
                f"Tensor {name} holds {codes.dtype}, but quantization_config implies {code} codes."
            )
        for needless in (f"{name}_shape", f"{name}_zero_point"):  # symmetric, so those are zeros
            if needless in tensors:
                tensors.read(needless, tensors.shape(needless))
        return codes.contiguous().view(torch.uint8) if code == "int4" else codes

    def _read_scales(self, tensors: Tensors, stored: Stored, expert: Index, rows: range) -> Tensor:
        """One row of scales for each of `rows`, across all the channels."""
        name = stored.name + self.scale_suffix
        *stack, outputs, channels = stored.shape
        if not self.block_rows:
            return tensors.read(name, tensors.shape(name), expert).float().expand(len(rows), 1)
        grid = *stack, -(-outputs // self.block_rows), self.scheme.blocks(channels)
        blocks = torch.arange(rows.start, rows.stop) // self.block_rows
        first, last = int(blocks[0]), int(blocks[-1])
        scales = tensors.read(name, grid, (*expert, slice(first, last + 1)))
        if scales.element_size() == 1:
            exponents = scales.view(torch.float8_e8m0fnu)
            is_kept = self.scheme.scale_format == "e8m0"
            return (exponents.view(torch.uint8) if is_kept else exponents.float())[blocks - first]
        return scales.float()[blocks - first]
