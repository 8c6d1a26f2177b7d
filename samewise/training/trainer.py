"""One optimizer step at a time: draw anchors, predict their blocks, and learn from the errors."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samewise.contracts.dflash import DraftConfig
from samewise.training.blocks import Blocks, TrainingOps
from samewise.training.features import Target
from samewise.training.responses import Response
from samewise.training.student import Student

_ANCHORS_A_TEXT = 64
_IGNORED = -100  # the label that cross_entropy skips, for rows past a text's end
# The softmax runs over the batch's labels, the commonest tokens and a sample of the rest, because
# the whole head would cost several times more than the draft.
_COMMON_TOKENS = 1536
_SAMPLED_TOKENS = 512


class Trainer:
    def __init__(
        self, config: DraftConfig, target: Target, responses: list[Response], compute: torch.dtype
    ) -> None:
        self._config, self._target, self._responses = config, target, responses
        self._device = device = target.device
        self._rows_a_step = 4096 if device.type == "cpu" else 16384
        self._head = target.head().to(compute)
        outputs = torch.tensor([token for response in responses for token in response.output])
        counts = outputs.bincount(minlength=len(self._head))
        self._common = counts.argsort(descending=True, stable=True)[:_COMMON_TOKENS].to(device)
        self._order = self._shuffled_forever()

        # Hidden states have outlying channels, and a text's first row is an outlier too.
        sample = torch.cat([self._features(i)[1:] for i in range(min(16, len(responses)))])
        self.feature_scale = sample.float().square().mean(0).add(1e-8).rsqrt()

        self.student = Student(config, TrainingOps(device, compute))
        with torch.no_grad():  # so that the first logits are small, whatever the head's scale
            self.student.norms["norm.weight"] *= 0.3 / self._head.float().norm(dim=1).mean()
        self._peak_rate = 0.06 * config.network["hidden_size"] ** -0.5
        self._optimizers = [
            torch.optim.Muon(self.student.matrices, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(self.student.norms.values(), weight_decay=0),
        ]
        decay = min(config.block_size / 2, 7)  # early proposals matter most
        self._emphasis = torch.exp(-torch.arange(config.block_size - 1, device=device) / decay)

    def step(self, progress: float) -> tuple[float, float]:
        """Train once, at `progress` from 0 to 1. Returns the loss and an acceptance length."""
        features, blocks, tokens = self._draw()
        inputs = tokens.clone()
        inputs[:, 1:] = int(self._config.mask_token)
        hidden = self.student(features, self._target.embed(inputs.flatten()), blocks)
        logits, labels = self._logits(hidden.unflatten(0, tokens.shape)[:, 1:], tokens[:, 1:])
        losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        loss = (losses.view_as(labels) * self._emphasis).mean() / self._emphasis.mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.student.weights, 1.0)
        # The rate rises over the first 2% of the time, and falls over the last 70%.
        schedule = min((progress + 0.001) / 0.02, 1.0, (1 - progress) / 0.7)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self._peak_rate * max(schedule, 0.01)
            optimizer.step()
            optimizer.zero_grad()
        accepted = (logits.max(2).indices == labels).cumprod(1).sum(1)
        return loss.item(), 1 + accepted.float().mean().item()

    def state(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        weights = self.student.weights
        return {"weights": weights, "optimizers": optimizers, "feature_scale": self.feature_scale}

    def restore(self, state: dict[str, Any]) -> None:
        self.feature_scale.copy_(state["feature_scale"])
        for weight, saved in zip(self.student.weights, state["weights"], strict=True):
            weight.data.copy_(saved)
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _draw(self) -> tuple[Tensor, Blocks, Tensor]:
        """The features of some texts, blocks within them, and those blocks' true tokens."""
        size, device = self._config.block_size, self._device
        features, anchors, tokens = [], [], []
        wanted = self._rows_a_step // size
        while wanted:
            index = next(self._order)
            text = self._responses[index].tokens
            possible = range(len(self._responses[index].prompt), len(text) - 1)
            chosen = random.sample(possible, min(len(possible), _ANCHORS_A_TEXT, wanted))
            wanted -= len(chosen)
            padded = text + [_IGNORED] * size
            tokens += [padded[anchor : anchor + size] for anchor in chosen]
            anchors.append(torch.tensor(chosen, device=device).repeat_interleave(size))
            features.append(self._features(index)[: max(chosen)])
        positions = torch.cat(anchors).view(-1, size) + torch.arange(size, device=device)
        blocks = Blocks(positions.flatten(), [len(rows) for rows in features], anchors)
        return torch.cat(features) * self.feature_scale, blocks, torch.tensor(tokens, device=device)

    def _logits(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of the candidate tokens, and the labels as indices into them."""
        others = torch.ones(len(self._head), dtype=torch.bool, device=self._device)
        others[self._common] = others[tokens.clamp(min=0)] = False
        certain, rest = torch.where(~others)[0], torch.where(others)[0]
        sampled = rest[torch.randperm(len(rest), device=self._device)[:_SAMPLED_TOKENS]]
        # A sampled token stands for many, so its logit is raised by the log of their number.
        stands_for = self._head.new_ones(len(certain) + len(sampled))
        stands_for[len(certain) :] = len(rest) / max(1, len(sampled))
        head = self._head[torch.cat([certain, sampled])]
        logits = functional.linear(hidden.to(head.dtype), head, stands_for.log()).float()
        labels = torch.searchsorted(certain, tokens.contiguous())
        return logits, labels.masked_fill(tokens == _IGNORED, _IGNORED)

    def _features(self, index: int) -> Tensor:
        return self._target.features(index, self._responses[index].tokens)

    def _shuffled_forever(self) -> Iterator[int]:
        count = len(self._responses)
        while True:
            yield from random.sample(range(count), count)
