"""Rotary positions: the frequencies that each kind of scaling gives."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from samewise.models.layers.blocks import Pass
from samewise.models.scope import Scope, unsupported

Parameters = Mapping[str, Any]


class Rope:
    """The config's `rope_parameters`, or its entry for `layer_type` if it has one for each.

    `partial`: the family obeys `partial_rotary_factor`. In others it is refused.
    """

    def __init__(self, scope: Scope, layer_type: str | None = None, partial: bool = False) -> None:
        self.ops = scope.ops
        parameters = scope.config["rope_parameters"]
        parameters = parameters.get(layer_type, parameters)
        kind = parameters.get("rope_type", "default")
        if kind not in SCALINGS:
            raise unsupported("rope_type", kind, tuple(SCALINGS))
        fraction = parameters.get("partial_rotary_factor", 1.0)
        if fraction != 1 and not partial and kind != "proportional":
            raise unsupported("partial_rotary_factor", fraction, (1.0,))
        size = head_size(scope.config)
        if kind != "proportional":
            size = int(size * fraction)
        if kind == "yarn" and parameters.get("factor") is None:
            original = parameters["original_max_position_embeddings"]
            parameters = {
                **parameters,
                "factor": scope.config["max_position_embeddings"] / original,
            }
        plain = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
        self.frequencies = SCALINGS[kind](plain, parameters).to(self.ops.settings.device)
        self.scale = _yarn_scale(parameters) if kind == "yarn" else 1.0
        self.key = self.scale, *self.frequencies.tolist()  # layers that agree share their angles

    def angles(self, run: Pass) -> Tensor:
        positions = run.step.batch.positions
        return run.once(self.key, lambda: self.ops.angles(positions, self.frequencies, self.scale))


def head_size(config: Mapping[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 0.1 * weight * math.log(factor) + 1.0 if factor > 1 else 1.0


def _yarn_scale(parameters: Parameters) -> float:
    if parameters.get("attention_factor") is not None:
        return parameters["attention_factor"]
    factor, own, overall = (parameters.get(key) for key in ("factor", "mscale", "mscale_all_dim"))
    assert factor is not None
    if own and overall:
        return yarn_magnitude(factor, own) / yarn_magnitude(factor, overall)
    return yarn_magnitude(factor)


def _blend(plain: Tensor, factor: float, kept: Tensor) -> Tensor:
    """Slow each frequency by `factor`, except for the share of it that is `kept`."""
    kept = kept.clamp(0, 1)
    return plain / factor * (1 - kept) + plain * kept


def _llama3(plain: Tensor, parameters: Parameters) -> Tensor:
    turns = parameters["original_max_position_embeddings"] / (2 * math.pi / plain)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    return _blend(plain, parameters["factor"], (turns - low) / (high - low))


def _yarn(plain: Tensor, parameters: Parameters) -> Tensor:
    def pair_that_turns(times: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / (times * 2 * math.pi)
        return len(plain) * math.log(wavelength) / math.log(parameters["rope_theta"])

    low = pair_that_turns(parameters.get("beta_fast") or 32)
    high = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    slowed = (torch.arange(len(plain)) - low) / (high - low or 0.001)
    return _blend(plain, parameters["factor"], 1 - slowed)


def _proportional(plain: Tensor, parameters: Parameters) -> Tensor:
    """Pairs span the whole head, and only the fastest of them turn."""
    turning = int(parameters.get("partial_rotary_factor", 1.0) * len(plain))
    return plain * (torch.arange(len(plain)) < turning) / parameters.get("factor", 1.0)


SCALINGS: dict[str, Callable[[Tensor, Parameters], Tensor]] = {
    "default": lambda plain, _: plain,
    "linear": lambda plain, parameters: plain / parameters["factor"],
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
}
