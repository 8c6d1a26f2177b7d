"""The kernels' own float8 conversions, against torch's."""

import torch
import triton
import triton.language as tl

from samewise.ops.triton.elementwise import decode_e4m3, encode_e4m3


@triton.jit
def round_trip(source, codes, decoded):
    i = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    code = encode_e4m3(tl.load(source + i))
    tl.store(codes + i, code)
    tl.store(decoded + i, decode_e4m3(code))


def test_every_half_encodes_and_every_code_decodes(settings):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    values = halves.float().nan_to_num(0.0).to(settings.device)
    codes, decoded = torch.empty_like(values, dtype=torch.uint8), torch.empty_like(values)
    round_trip[(16,)](values, codes, decoded)
    wanted = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(codes, wanted.view(torch.uint8))
    assert torch.equal(decoded, wanted.float())
