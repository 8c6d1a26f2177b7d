"""Layers that keep a state for each request instead of a key for each token."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from samewise.contracts.cache import StateCache
from samewise.models.layers.blocks import Pass
from samewise.models.layers.linear import Linear, split
from samewise.models.layers.norms import WideNorm
from samewise.models.modules import Part
from samewise.models.scope import Scope
from samewise.ops.specs import Decay, Function, Norm


class Convolution:
    """A short causal convolution over this rank's `channels` out of `size`."""

    def __init__(
        self, scope: Scope, size: int, channels: Tensor, taps: int, bias: bool, function: Function
    ) -> None:
        self.ops, self.function = scope.ops, function
        self.weight = scope.tensor("weight", size, 1, taps)[channels, 0].T.contiguous()
        self.bias = scope.tensor("bias", size)[channels] if bias else None
        self.state = scope.cache(StateCache((taps - 1, len(channels))))

    def __call__(self, x: Tensor, run: Pass) -> Tensor:
        states = run.step.storage[self.state]
        op = partial(self.ops.short_conv, x, self.weight, self.bias, self.function, states)
        return run.step.recur(op)


class GatedDelta:
    """Qwen's linear attention."""

    def __init__(self, scope: Scope) -> None:
        config, self.ops = scope.config, scope.ops
        key_heads, self.heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        key_size, value_size = config["linear_key_head_dim"], config["linear_value_head_dim"]
        self.key_width, self.value_width = key_heads * key_size, self.heads * value_size
        keys, self.values = scope.share(key_heads, key_size), scope.share(self.heads, value_size)
        self.own_heads = scope.share(self.heads)
        self.widths = len(keys), len(keys), len(self.values)
        self.qkv = torch.cat([keys, self.key_width + keys, 2 * self.key_width + self.values])
        self.qkv_width = 2 * self.key_width + self.value_width

        self.input = Linear(scope, *self.input_parts(scope))
        taps, function = config["linear_conv_kernel_dim"], scope.require("hidden_act", "silu")
        self.conv = Convolution(scope / "conv1d", self.qkv_width, self.qkv, taps, False, function)
        self.decay = _decay(scope, self.heads)
        self.state = scope.cache(StateCache((len(self.own_heads), key_size, value_size)))
        # Unlike the model's other norms, this one does not add 1 to its weight.
        self.norm = Norm(
            scope.tensor("norm.weight", value_size), value_size, config["rms_norm_eps"]
        )
        output = scope.matrix(
            "out_proj", config["hidden_size"], self.value_width, columns=self.values
        )
        self.output = Linear(scope, output)

    def input_parts(self, scope: Scope) -> list[Part]:
        """This rank's [q | k | v], output gate, beta and step."""
        return [
            scope.matrix("in_proj_qkv", self.qkv_width, rows=self.qkv),
            scope.matrix("in_proj_z", self.value_width, rows=self.values),
            scope.matrix("in_proj_b", self.heads, rows=self.own_heads, role="gate"),
            scope.matrix("in_proj_a", self.heads, rows=self.own_heads, role="gate"),
        ]

    def __call__(self, x: Tensor, run: Pass, residual: Tensor | None) -> Tensor:
        ops, states = self.ops, run.step.storage[self.state]
        qkv, gate, beta, dt = self.input.split(x)
        q, k, v = split(self.conv(qkv, run), *self.widths)
        mixed = run.step.recur(partial(ops.gated_delta, q, k, v, dt, beta, self.decay, states))
        return self.output(ops.gate(ops.norm(mixed, self.norm), gate, "silu"), residual)


class Mamba:
    """Mamba-2, from the `mamba_*` keys of Granite's and Falcon-H1's configs.

    `multipliers` scale the gate, x, b, c and the step, in that order.
    """

    def __init__(
        self,
        scope: Scope,
        *,
        output_bias: bool,
        norm: bool = True,
        norm_before_gate: bool = False,
        input_scale: float = 1.0,
        multipliers: Sequence[float] = (1.0,) * 5,
        output_scale: float = 1.0,
    ) -> None:
        config, self.ops = scope.config, scope.ops
        heads, head_size = config["mamba_n_heads"], config["mamba_d_head"]
        groups, state_size = config["mamba_n_groups"], config["mamba_d_state"]
        width, b_width = heads * head_size, groups * state_size
        own_heads, x = scope.share(heads), scope.share(heads, head_size)
        b = scope.share(groups, state_size, copied=True)
        self.widths = len(x), len(b), len(b)
        xbc, xbc_width = torch.cat([x, width + b, width + b_width + b]), width + 2 * b_width

        counts = torch.tensor([width, width, b_width, b_width, heads])
        scales = torch.tensor(multipliers, dtype=torch.float32).repeat_interleave(counts)
        parts = [
            scope.matrix("in_proj", len(scales), rows=rows, bias=config["mamba_proj_bias"]).scaled(
                scales[rows], input_scale
            )
            for rows in (x, width + xbc, width + xbc_width + own_heads)
        ]
        self.input = Linear(scope, *parts)
        taps, bias = config["mamba_d_conv"], config["mamba_conv_bias"]
        function = scope.require("hidden_act", "silu")
        self.conv = Convolution(scope / "conv1d", xbc_width, xbc, taps, bias, function)
        self.decay = _decay(scope, heads, config["time_step_limit"])
        self.skip = scope.tensor("D", heads)[own_heads]
        self.state = scope.cache(StateCache((len(own_heads), state_size, head_size)))
        self.norm = WideNorm(scope, "norm", width, x, groups) if norm else None
        self.norm_before_gate = norm_before_gate
        output = scope.matrix("out_proj", config["hidden_size"], width, columns=x, bias=output_bias)
        self.output = Linear(scope, output.scaled(output_scale))

    def __call__(self, x: Tensor, run: Pass, residual: Tensor | None) -> Tensor:
        ops, states = self.ops, run.step.storage[self.state]
        gate, xbc, dt = self.input.split(x)
        x, b, c = split(self.conv(xbc, run), *self.widths)
        mixed = run.step.recur(partial(ops.mamba2, x, b, c, dt, self.skip, self.decay, states))
        if self.norm and self.norm_before_gate:
            mixed = self.norm(mixed)
        mixed = ops.gate(mixed, gate, "silu")
        if self.norm and not self.norm_before_gate:
            mixed = self.norm(mixed)
        return self.output(mixed, residual)


def _decay(scope: Scope, heads: int, limits: Sequence[float] | None = None) -> Decay:
    own = scope.share(heads)
    low, high = limits or Decay.limits
    rate, bias = -scope.tensor("A_log", heads).exp(), scope.tensor("dt_bias", heads)
    return Decay(rate[own], bias[own], (float(low), float(high)))
