"""Attention through FlashInfer, and all else on the Triton back end. Not batch-invariant."""

from samewise.ops.flashinfer.backend import FlashInferOps

__all__ = ["FlashInferOps"]
