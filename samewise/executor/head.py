"""From hidden states to tokens: the picks of a step, through the output head and the sampler."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from samewise.contracts.plan import Pick, Segment, StepResult
from samewise.executor.staging import Staging, Table
from samewise.models.base import Model
from samewise.ops.base import Ops
from samewise.ops.batch import Sampled, SamplingBatch

MAX_ROWS = 256  # of logits at a time, which bounds their memory when a long prompt is scored
_ADJUSTMENT_BYTES = 12
_ADJUSTMENTS_A_RUN = 1 << 20


@dataclass
class PendingPicks:
    """A step's picks on their way to the host."""

    tokens_on_device: Tensor | None
    runs: list[tuple[list[Pick], list[Tensor]]]  # with host copies of the fields of `Sampled`
    arrived: torch.cuda.Event | None

    def wait(self) -> StepResult:
        if self.arrived is not None:
            self.arrived.synchronize()
        result = StepResult([], [], {})
        for picks, (tokens, logprobs, *top) in self.runs:
            if top:
                top_tokens, top_logprobs = (part.tolist() for part in top)
                for row, pick in enumerate(picks):
                    if count := pick.sampler.top_logprobs:
                        best = zip(top_logprobs[row][:count], top_tokens[row], strict=False)
                        result.top_logprobs[len(result.tokens) + row] = list(best)
            result.tokens += tokens.tolist()
            result.logprobs += logprobs.tolist()
        return result


class Head:
    def __init__(self, model: Model, ops: Ops) -> None:
        self.model, self.ops = model, ops
        device = ops.settings.device
        self.mask_words = -(-model.vocab_size // 32)
        self.masks = Table(device, ops.bucket(MAX_ROWS) * self.mask_words)
        self.adjustments = Table(device, 3 * max(_ADJUSTMENTS_A_RUN, model.vocab_size))
        self._buckets: dict[int, _Bucket] = {}

    def launch(self, hidden: Tensor, segments: list[Segment], starts: list[int]) -> PendingPicks:
        picks = [pick for segment in segments for pick in segment.picks]
        rows = [at + pick.row for s, at in zip(segments, starts, strict=True) for pick in s.picks]
        positions = [segment.start + pick.row for segment in segments for pick in segment.picks]
        tokens, runs = [], []
        for run in self._runs(picks):
            some = picks[run]
            sampled = self._bucket(len(some), hidden).run(hidden, some, rows[run], positions[run])
            wanted = sampled if any(pick.sampler.top_logprobs for pick in some) else sampled[:2]
            live = [part[: len(some)] for part in wanted]
            runs.append((some, [part.to("cpu", non_blocking=True, copy=True) for part in live]))
            tokens.append(live[0].clone())
        arrived = torch.cuda.current_stream().record_event() if hidden.is_cuda else None
        return PendingPicks(torch.cat(tokens) if tokens else None, runs, arrived)

    def _runs(self, picks: list[Pick]) -> Iterator[slice]:
        """Cut the picks into runs that fit the buffers."""
        start = used = 0
        for index, pick in enumerate(picks):
            used += len(pick.adjustments)
            if index - start == MAX_ROWS or used > 4 * self.adjustments.capacity:
                yield slice(start, index)
                start, used = index, len(pick.adjustments)
        if picks:
            yield slice(start, None)

    def _bucket(self, rows: int, hidden: Tensor) -> "_Bucket":
        capacity = self.ops.bucket(rows)
        if capacity not in self._buckets:
            self._buckets[capacity] = _Bucket(self, hidden.new_zeros(capacity, hidden.shape[1]))
        return self._buckets[capacity]


class _Bucket:
    """The recorded head and sampler for one row capacity, with their inputs."""

    _FLOATS = ("temperature", "top_p", "min_p")
    _INTEGERS = ("top_k", "positions", "forced", "top_logprobs", "mask_rows")

    def __init__(self, head: Head, hidden: Tensor) -> None:
        self._head, self._hidden, rows = head, hidden, len(hidden)
        self._staging = Staging(
            hidden.device,
            **dict.fromkeys((*self._FLOATS, *self._INTEGERS, "hidden_rows"), rows),
            noise_keys=2 * rows,
            adjustment_starts=rows + 1,
            live=1,
        )
        fields = self._staging.on_device
        batch = SamplingBatch(
            **{name: fields[name].view(torch.float32) for name in self._FLOATS},
            **{name: fields[name] for name in self._INTEGERS},
            noise_keys=fields["noise_keys"].view(torch.int64),
            adjustment_starts=fields["adjustment_starts"],
            adjustments=head.adjustments.device.view(-1, 3),
            masks=head.masks.device.view(-1, head.mask_words)[:rows],
        )
        self._fill([], [], [])
        self._program = head.ops.record(
            lambda: head.ops.sample(head.model.logits(hidden), batch), fields["live"], "head"
        )

    def run(self, hidden: Tensor, picks: list[Pick], rows: list[int], at: list[int]) -> Sampled:
        self._fill(picks, rows, at)
        chosen = self._staging.on_device["hidden_rows"][: len(rows)]
        torch.index_select(hidden, 0, chosen, out=self._hidden[: len(rows)])
        return self._program.run()

    def _fill(self, picks: list[Pick], rows: list[int], positions: list[int]) -> None:
        fields, live = self._staging.arrays, len(picks)
        samplers = [pick.sampler for pick in picks]
        self._staging.words.fill(0)  # a padding row is forced to token 0, the cheapest pick
        fields["live"][0] = live
        fields["hidden_rows"][:live] = rows
        fields["positions"][:live] = positions
        fields["forced"][:live] = [pick.forced for pick in picks]
        fields["temperature"].view(np.float32)[:live] = [s.temperature for s in samplers]
        fields["top_p"].view(np.float32)[:live] = [s.top_p for s in samplers]
        fields["min_p"].view(np.float32)[:live] = [s.min_p for s in samplers]
        fields["top_k"][:live] = [s.top_k for s in samplers]
        fields["top_logprobs"][:live] = [s.top_logprobs for s in samplers]
        fields["noise_keys"].view(np.int64)[:live] = [s.noise_key for s in samplers]

        sizes = (len(pick.adjustments) // _ADJUSTMENT_BYTES for pick in picks)
        *starts, total = accumulate(sizes, initial=0)
        fields["adjustment_starts"][:live], fields["adjustment_starts"][live:] = starts, total
        self._head.adjustments.write(b"".join([pick.adjustments for pick in picks]))

        fields["mask_rows"].fill(-1)
        if masked := [row for row, pick in enumerate(picks) if pick.allowed]:
            fields["mask_rows"][masked] = range(len(masked))
            size = 4 * self._head.mask_words  # a tokenizer and its model can differ in size
            masks = [picks[row].allowed[:size].ljust(size, b"\0") for row in masked]
            self._head.masks.write(b"".join(masks))
        self._staging.upload()
