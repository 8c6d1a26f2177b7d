"""Which page and state slot holds what. Bookkeeping only: the executor owns the tensors."""

from samewise.cache.leases import Cache, Sequence
from samewise.cache.radix import Hit, common_length

__all__ = ["Cache", "Hit", "Sequence", "common_length"]
