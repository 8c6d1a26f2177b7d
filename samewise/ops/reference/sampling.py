"""The definition of sampling.

1. Logprobs are the log-softmax of the raw logits. A forced token needs nothing more.
2. Adjustments apply, and tokens that the grammar forbids go to -inf.
3. At temperature 0 the best token wins, ties to the lower id.
4. Otherwise logits are divided by the temperature. Top-k, then top-p over what is left, and min-p
   each set a threshold, and tokens that tie with it stay.
5. The best of the kept logits plus Gumbel noise wins.
"""

import numpy as np
import torch
from torch import Tensor

from samewise.contracts.plan import MAX_TOP_LOGPROBS
from samewise.ops.batch import Sampled, SamplingBatch
from samewise.ops.reference.routing import best


def sample(logits: Tensor, picks: SamplingBatch) -> Sampled:
    rows, vocab_size = logits.shape
    logprobs = logits.log_softmax(1)
    out = Sampled(
        tokens=logits.new_zeros(rows, dtype=torch.int32),
        logprobs=logits.new_full((rows,), torch.nan),
        top_tokens=logits.new_zeros(rows, MAX_TOP_LOGPROBS, dtype=torch.int32),
        top_logprobs=logits.new_zeros(rows, MAX_TOP_LOGPROBS),
    )
    for row in range(rows):
        token = int(picks.forced[row])
        if token < 0:
            scores = _constrain(logits[row], picks, row)
            if not scores.max().isfinite():
                continue
            token = _choose(scores, picks, row)
        out.tokens[row], out.logprobs[row] = token, logprobs[row, token]
        if count := min(int(picks.top_logprobs[row]), vocab_size):
            top = best(logits[row], count)
            out.top_tokens[row, :count], out.top_logprobs[row, :count] = top, logprobs[row, top]
    return out


def gumbel_noise(key: int, position: int, vocab_size: int) -> Tensor:
    """SplitMix64, at the counter (position, token) of the stream that `key` starts."""
    counters = np.arange(vocab_size, dtype=np.uint64) | np.uint64(position << 32)
    z = np.uint64(key) + counters * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    uniform = (torch.from_numpy((z >> 33).astype(np.float32)) + 0.5) * 2**-31
    # Winners come from small values, where a float32 has the resolution that rare tokens need.
    return -torch.log(-torch.log1p(-uniform.clamp(max=1 - 2**-24)))


def _constrain(logits: Tensor, picks: SamplingBatch, row: int) -> Tensor:
    scores = logits.clone()
    records = picks.adjustments[slice(*picks.adjustment_starts[row : row + 2].tolist())]
    tokens = records[:, 0].long()
    penalty, shift = records.view(torch.float32)[:, 1:].T
    old = scores[tokens]
    scores[tokens] = torch.where(old > 0, old / penalty, old * penalty) + shift
    if (mask_row := int(picks.mask_rows[row])) >= 0:
        ids = torch.arange(len(scores), device=scores.device)
        scores[(picks.masks[mask_row, ids // 32] >> ids % 32) & 1 == 0] = -torch.inf
    return scores


def _choose(scores: Tensor, picks: SamplingBatch, row: int) -> int:
    if picks.temperature[row] == 0:
        return int(scores.argmax())
    scores = (scores - scores.max()) / picks.temperature[row]
    kept = scores.sort(descending=True).values
    if 0 < (top_k := int(picks.top_k[row])) < len(kept):
        kept = kept[kept >= kept[top_k - 1]]
    if (top_p := float(picks.top_p[row])) < 1:
        short_of_mass = kept.double().softmax(0).cumsum(0) < top_p
        kept = kept[: int(short_of_mass.sum()) + 1]
    threshold = torch.maximum(kept[-1], picks.min_p[row].log())
    noise = gumbel_noise(int(picks.noise_keys[row]), int(picks.positions[row]), len(scores))
    return int(torch.where(scores >= threshold, scores + noise.to(scores), -torch.inf).argmax())
