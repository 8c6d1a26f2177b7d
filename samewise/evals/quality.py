"""How far a low-precision model's predictions are from the unquantized model's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from samewise.args import Context, ServerArgs, resolve
from samewise.contracts.errors import ConfigError
from samewise.engine.tokenizer import Tokenizer
from samewise.training.reader import Reader

_ROWS = 128  # of logits at a time


@dataclass(frozen=True)
class Quality:
    tokens: int
    mean_kl: float  # KL(baseline || candidate), in nats
    mean_kl_error: float  # the standard error
    p99_kl: float
    top1_agreement: float
    perplexity: float
    baseline_perplexity: float


def measure_quality(
    args: ServerArgs,
    text: str,
    chunk_tokens: int = 512,
    max_chunks: int | None = None,
    baseline_path: str | None = None,
) -> Quality:
    """Cuts the text into chunks and scores each one's second half, as llama-perplexity does."""
    candidate = resolve(args)
    baseline = _resolve_baseline(candidate, args, baseline_path)
    if chunk_tokens > candidate.args.context_length:
        raise ConfigError(f"--chunk-tokens exceeds the context of {candidate.args.context_length}.")
    chunks = _cut(text, Tokenizer(candidate.args), chunk_tokens)[:max_chunks]
    readers = Reader(baseline, chunk_tokens), Reader(candidate, chunk_tokens)
    first, records = chunk_tokens // 2, []
    for chunk in tqdm(chunks, "Scoring", unit="chunk", disable=None, leave=False):
        targets = torch.tensor(chunk[first + 1 :]).split(_ROWS)
        runs = [_logprobs(reader, chunk[:-1], first) for reader in readers]
        records += [_compare(*run) for run in zip(*runs, targets, strict=True)]
    kl, agreed, logprobs, baseline_logprobs = torch.cat(records, dim=1).double()
    return Quality(
        tokens=len(kl),
        mean_kl=kl.mean().item(),
        mean_kl_error=kl.std().item() / math.sqrt(len(kl)),
        p99_kl=kl.quantile(0.99).item(),
        top1_agreement=agreed.mean().item(),
        perplexity=logprobs.mean().neg().exp().item(),
        baseline_perplexity=baseline_logprobs.mean().neg().exp().item(),
    )


def _resolve_baseline(candidate: Context, args: ServerArgs, path: str | None) -> Context:
    unset: dict[str, Any] = dict.fromkeys(("quantization", "quantization_rules", "kv_cache_dtype"))
    plain = replace(args, **unset)
    if path is not None:
        plain = replace(plain, model_path=path, revision=None)
    baseline = resolve(plain)
    if baseline.args == candidate.args:
        raise ConfigError(
            "There is nothing to compare. Pass --quantization, --quantization-rules or "
            "--kv-cache-dtype, or for a checkpoint that is quantized already, --baseline-model."
        )
    if baseline.model.config["vocab_size"] != candidate.model.config["vocab_size"]:
        raise ConfigError(f"--baseline-model {path} has another vocabulary than --model-path.")
    return baseline


def _cut(text: str, tokenizer: Tokenizer, size: int) -> list[list[int]]:
    tokens, opening = tokenizer.encode(text), tokenizer.encode("")  # such as a BOS token
    if len(tokens) < size:
        raise ConfigError(
            f"The text has {len(tokens)} tokens, fewer than one chunk of {size}. "
            "Give a longer one, or lower --chunk-tokens."
        )
    starts = range(0, len(tokens) - size + 1, size)
    return [opening + tokens[start + len(opening) : start + size] for start in starts]


def _compare(baseline: Tensor, candidate: Tensor, targets: Tensor) -> Tensor:
    """For each row: the divergence, whether the best tokens agree, and the target's logprobs."""
    rows = torch.arange(len(targets))
    kl = (baseline.exp() * (baseline - candidate)).sum(1)
    agreed = baseline.argmax(1) == candidate.argmax(1)
    return torch.stack([kl, agreed, candidate[rows, targets], baseline[rows, targets]]).cpu()


def _logprobs(reader: Reader, tokens: list[int], first: int) -> Iterator[Tensor]:
    """What the rows from `first` on predict, a run of them at a time."""
    for rows in reader.read(tokens)[first:].split(_ROWS):
        yield reader.model.logits(rows).log_softmax(1)
