"""The op contract (`base.Ops`) and its back ends, a package each."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samewise.ops.base import Ops, OpsSettings

_CLASSES = {
    "reference": "ReferenceOps",
    "cpu": "CpuOps",
    "triton": "TritonOps",
    "flashinfer": "FlashInferOps",
}


def create_ops(backend: str, settings: "OpsSettings") -> "Ops":
    """Import only the chosen back end: the others' libraries may be missing."""
    return getattr(import_module(f"samewise.ops.{backend}"), _CLASSES[backend])(settings)
