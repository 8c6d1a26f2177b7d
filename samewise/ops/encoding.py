"""Low-precision formats in plain torch: the definition that the kernels are tested against."""

import torch
from torch import Tensor
from torch.nn import functional

from samewise.contracts.schemes import Scheme
from samewise.ops.weights import Weight

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NIBBLE_VALUES = {
    "int4": tuple(float(code) for code in range(-8, 8)),
    "e2m1": (*E2M1_MAGNITUDES, *(-value for value in E2M1_MAGNITUDES)),
}
SMALLEST_PEAK = 1e-30  # stands in for zero, so that an all-zero block has a usable scale
_TOP_EXPONENTS = {"e4m3": 8, "e2m1": 2}
_INT4_PEAK_CODES = (-7.0, -7.5, -8.0, -8.5, -9.0)  # where a block's largest value may land
_CHUNK = 1 << 17  # elements that a CPU thread encodes at a time, which stay in its cache


def quantize(tensor: Tensor, scheme: Scheme) -> Weight:
    """Encode `[..., N, K]`. A row's codes depend on that row alone."""
    channels = tensor.shape[-1]
    if channels % scheme.channel_multiple:
        raise ValueError(f"{scheme.name} cannot hold rows of {channels} channels")
    rows = tensor.reshape(-1, channels)
    step = max(1, _CHUNK * torch.get_num_threads() // channels) if tensor.is_cpu else len(rows)
    parts = [_encode(chunk, scheme) for chunk in rows.split(step)]
    values, scales = (
        torch.cat(part).view(*tensor.shape[:-1], -1) for part in zip(*parts, strict=True)
    )
    return Weight(values, scales, scheme)


def decode(weight: Weight) -> Tensor:
    """The float32 matrix that a weight stands for."""
    scheme, values = weight.scheme, weight.values
    if scheme is None or weight.scales is None:
        return values.float()
    if scheme.bits == 4:
        table = torch.tensor(NIBBLE_VALUES[scheme.weight_format], device=values.device)
        values = table[split_nibbles(values).long()]
    channels = values.shape[-1]
    blocks = _blocks(values.float(), scheme.weight_block) * _float_scales(weight.scales)[..., None]
    return hadamard(_rows(blocks, channels), scheme.rotation(channels))


def round_activations(x: Tensor, scheme: Scheme) -> Tensor:
    """What a product sees of its input, in float32."""
    channels = x.shape[-1]
    rotation = scheme.rotation(channels)
    blocks = _blocks(hadamard(x, rotation), scheme.activation_block)
    peaks = _peaks(blocks)
    if scheme.activation_format == "int8":
        blocks = (blocks * peaks.new_tensor(127).div(peaks)).round() * (peaks / 127)
    else:
        scales = _float_scales(_exponents(peaks, "e4m3"))
        blocks = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
    return hadamard(_rows(blocks, channels), rotation) / rotation


def split_nibbles(values: Tensor) -> Tensor:
    return torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)


def hadamard(x: Tensor, size: int) -> Tensor:
    """Sylvester's transform of each run of `size` channels. Twice gives `size` times x."""
    if size == 1:
        return x.float()
    # Butterflies, because a matrix product's rounding may vary with the thread count. Channels
    # go first, which makes every addition run over adjacent memory.
    runs = x.reshape(-1, size).float().t().clone(memory_format=torch.contiguous_format)
    spare = torch.empty_like(runs)
    for stage in range(size.bit_length() - 1):
        shape = (size >> stage + 1, 2, -1)
        (a, b), (sums, differences) = runs.view(shape).unbind(1), spare.view(shape).unbind(1)
        torch.add(a, b, out=sums)
        torch.sub(a, b, out=differences)
        runs, spare = spare, runs
    return runs.t().contiguous().view(x.shape)


def _encode(rows: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    channels = rows.shape[-1]
    rotation = scheme.rotation(channels)
    blocks = _blocks(hadamard(rows, rotation) / rotation, scheme.weight_block)
    scales = _choose_scales(blocks, scheme)
    codes = _nearest_codes(_rows(blocks / _float_scales(scales), channels), scheme.weight_format)
    if scheme.bits == 4:
        codes = codes[:, 0::2].add(codes[:, 1::2], alpha=16).to(torch.uint8)
    return codes, scales.squeeze(-1)


def _choose_scales(blocks: Tensor, scheme: Scheme) -> Tensor:
    if scheme.scale_format == "e8m0":
        return _exponents(_peaks(blocks), scheme.weight_format)
    if scheme.weight_format == "int4":
        scales = _fit_int4(blocks)
    else:
        scales = _peaks(blocks) / (127 if scheme.weight_format == "int8" else 448)
    return scales.to(getattr(torch, scheme.scale_format))


def _fit_int4(blocks: Tensor) -> Tensor:
    """The least-squares scale of the best of a few roundings. Its sign puts -8 to use."""
    high, low = blocks.amax(-1, keepdim=True), blocks.amin(-1, keepdim=True)
    peaks = torch.where(high > -low, high, low)
    peaks = torch.where(peaks.abs() < SMALLEST_PEAK, SMALLEST_PEAK, peaks)
    unit = blocks / peaks
    best, explained = torch.ones_like(peaks), torch.zeros_like(peaks)
    for peak_code in _INT4_PEAK_CODES:
        codes = (unit * peak_code).round_().clamp_(-8, 7)
        overlap = (codes * unit).sum(-1, keepdim=True)
        scales = overlap / codes.square_().sum(-1, keepdim=True).clamp_min_(1)
        best = torch.where(scales * overlap > explained, scales, best)
        explained = torch.maximum(scales * overlap, explained)
    return best * peaks


def _nearest_codes(scaled: Tensor, weight_format: str) -> Tensor:
    if weight_format == "int8":
        return scaled.round_().to(torch.int8)
    if weight_format == "int4":
        return scaled.round_().clamp_(-8, 7).add_(8)
    if weight_format == "e4m3":
        return scaled.to(torch.float8_e4m3fn)
    # E2M1's codes are evenly spaced up to 2, from 2 to 4, and from 4 on.
    size = scaled.abs()
    codes = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4).round_().clamp_max_(7)
    return codes.add_(scaled < 0, alpha=8)


def _exponents(peaks: Tensor, element_format: str) -> Tensor:
    """E8M0: the least power of two that brings each peak within 1.75 times the top binade."""
    rounded_up = (peaks.view(torch.int32) + 0x1FFFFF) >> 23
    return (rounded_up - _TOP_EXPONENTS[element_format]).to(torch.uint8)


def _float_scales(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _peaks(blocks: Tensor) -> Tensor:
    return blocks.abs().amax(-1, keepdim=True).clamp_min_(SMALLEST_PEAK)


def _blocks(x: Tensor, block: int) -> Tensor:
    block = block or x.shape[-1]
    if missing := -x.shape[-1] % block:
        x = functional.pad(x, (0, missing))
    return x.unflatten(-1, (-1, block))


def _rows(blocks: Tensor, channels: int) -> Tensor:
    return blocks.flatten(-2)[..., :channels]
