"""The contract in plain torch. Activations are float32; operands are rounded to the dtype."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from samewise.contracts.cache import TokenCache
from samewise.ops import encoding
from samewise.ops.base import Ops
from samewise.ops.batch import Batch
from samewise.ops.reference import attention, recurrence, routing, sampling
from samewise.ops.reference.activations import FUNCTIONS, activate
from samewise.ops.specs import NO_ACTIVATION, Activation, Function, Norm, PagedCache
from samewise.ops.weights import Weight


@dataclass(frozen=True)
class Matrix:
    weight: Weight
    bias: Tensor | None
    scale: Tensor | None
    activation: Activation

    def __getitem__(self, index: int) -> "Matrix":
        bias, scale = (None if part is None else part[index] for part in (self.bias, self.scale))
        return Matrix(_select(self.weight, index), bias, scale, self.activation)


def _select(weight: Weight, index: int | Tensor) -> Weight:
    scales = None if weight.scales is None else weight.scales[index]
    return Weight(weight.values[index], scales, weight.scheme)


class ReferenceOps(Ops):
    store = staticmethod(attention.store)
    attention = staticmethod(attention.paged_attention)
    short_conv = staticmethod(recurrence.short_conv)
    gated_delta = staticmethod(recurrence.gated_delta)
    mamba2 = staticmethod(recurrence.mamba2)
    route = staticmethod(routing.route)
    sample = staticmethod(sampling.sample)

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        scale: Tensor | None = None,
        activation: Activation = NO_ACTIVATION,
    ) -> Matrix:
        device = self.settings.device
        values = weight.values.to(device, None if weight.scheme else self.settings.dtype)
        scales, bias, scale = (
            None if part is None else part.to(device) for part in (weight.scales, bias, scale)
        )
        return Matrix(Weight(values, scales, weight.scheme), bias, scale, activation)

    def new_cache(self, declared: TokenCache, pages: int, page_size: int) -> PagedCache:
        def storage(size: int) -> Tensor:
            shape = (pages, page_size, declared.heads, size)
            return torch.empty(shape, dtype=self.settings.kv_dtype, device=self.settings.device)

        values = None if declared.value_in_key else storage(declared.value_size)
        return PagedCache(declared, page_size, storage(declared.key_size), values)

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0, first: int = 0) -> Tensor:
        index = tokens.long() - first
        held = (index >= 0) & (index < len(table.weight.values))
        return encoding.decode(_select(table.weight, index * held)) * held[:, None] * scale

    def product(self, x: Tensor, weight: Weight) -> Tensor:
        if weight.scheme is not None and weight.scheme.activation_format is not None:
            x = encoding.round_activations(x, weight.scheme)
        else:
            x = x.to(self.settings.dtype).float()
        return functional.linear(x, encoding.decode(weight))

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, float32: bool = False
    ) -> Tensor:
        y = self.product(x, matrix.weight)
        if matrix.bias is not None:
            y = y + matrix.bias
        if matrix.scale is not None:
            y = y * matrix.scale
        y = activate(y, matrix.activation)
        return y if residual is None else y + residual

    def linear_per_head(self, x: Tensor, stack: Matrix) -> Tensor:
        heads = x.chunk(len(stack.weight.values), dim=1)
        return torch.cat([self.linear(head, stack[i]) for i, head in enumerate(heads)], dim=1)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        runs = x.float().unflatten(1, (-1, norm.group))
        runs = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + norm.eps)
        return self.add((runs * norm.weight.view(-1, norm.group)).flatten(1), residual)

    def gate(self, x: Tensor, gate: Tensor, function: Function) -> Tensor:
        return x * FUNCTIONS[function](gate.float())

    def add(self, x: Tensor, y: Tensor | None, scale: float = 1.0) -> Tensor:
        total = x.float() if y is None else x.float() + y
        return total if scale == 1 else total * scale

    def concat(self, parts: Sequence[Tensor], heads: int = 1) -> Tensor:
        return torch.cat([part.unflatten(1, (heads, -1)) for part in parts], dim=2).flatten(1)

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
        turns = positions[:, None].float() * frequencies
        return torch.cat([turns.cos(), turns.sin()], dim=1) * scale

    def rotate(self, x: Tensor, size: int, angles: Tensor | None, norm: Norm | None) -> Tensor:
        """`[T, heads, size]`, normalized and rotated."""
        heads = (x.float() if norm is None else self.norm(x, norm)).unflatten(1, (-1, size))
        if angles is None:
            return heads
        cos, sin = angles[:, None].chunk(2, dim=2)
        half = cos.shape[2]
        a, b, rest = heads.split([half, half, size - 2 * half], dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2)

    def rotate_and_cache(
        self,
        q: Tensor | None,
        k: Tensor | None,
        v: Tensor | None,
        angles: Tensor | None,
        cache: PagedCache,
        batch: Batch,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
    ) -> Tensor | None:
        size = cache.declared.key_size
        if k is not None:
            self.store(self.rotate(k, size, angles, k_norm), v, cache, batch)
        return None if q is None else self.rotate(q, size, angles, q_norm).flatten(1)

    def experts(
        self,
        x: Tensor,
        up: Matrix,
        down: Matrix,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor | None = None,
    ) -> Tensor:
        outputs = x.new_zeros(*chosen.shape, down.weight.values.shape[1], dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            outputs[rows, places] = self.linear(self.linear(x[rows], up[expert]), down[expert])
        return self.add((outputs * weights[:, :, None]).sum(1), residual)
