"""What layers ask the cache to keep, and the pools that result."""

from msgspec import Struct

# Index 0 of every pool is never handed out. Padding rows write to the null page, and the null
# state slot stays zero, so a new request starts from it.
NULL_PAGE = 0
NULL_SLOT = 0


class TokenCache(Struct, frozen=True):
    """A key and a value for each token, or only for the last `window` tokens."""

    heads: int
    key_size: int
    value_size: int
    window: int | None = None
    # Latent attention: the value is the last `value_size` channels of the key, stored once.
    value_in_key: bool = False

    @property
    def elements_per_token(self) -> int:
        return self.heads * (self.key_size + (0 if self.value_in_key else self.value_size))


class StateCache(Struct, frozen=True):
    """A float32 state of fixed size for each request: a convolution's tail or a recurrence."""

    shape: tuple[int, ...]


CacheDeclaration = TokenCache | StateCache


class CacheLayout(Struct, frozen=True):
    """Pool sizes. A pool of n has the usable indices 1..n, and n = 0 if no layer needs it."""

    page_size: int
    pages: int  # never 0: these pages also index the radix tree
    window: int = 0  # the widest window of any layer
    window_pages: int = 0
    state_slots: int = 0
