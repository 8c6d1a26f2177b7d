"""Plain torch ops: the oracle for the other back ends. Differentiable, slow and not invariant."""

from samewise.ops.reference.backend import ReferenceOps

__all__ = ["ReferenceOps"]
