import pytest
from hypothesis import given
from hypothesis import strategies as st

from samewise.args import ServerArgs
from samewise.contracts.cache import StateCache, TokenCache
from samewise.contracts.errors import ConfigError
from samewise.executor.pools import plan_layout

FULL, WINDOW, STATE = TokenCache(2, 8, 8), TokenCache(4, 8, 8, window=64), StateCache((10, 100))
PAGE_BYTES, WINDOW_PAGE_BYTES, SLOT_BYTES = 1024, 2048, 4000


def layout(caches, budget, **flags):
    sizes = {"context_length": 4096, "max_running_requests": 4, "chunked_prefill_size": 64}
    return plan_layout(caches, 2, budget, ServerArgs(model_path="m", page_size=16, **sizes | flags))


@given(
    st.lists(st.sampled_from([FULL, WINDOW, STATE]), min_size=1, max_size=4), st.integers(16, 26)
)
def test_the_pools_stay_within_one_budget(caches, power):
    planned = layout(caches, 2**power)
    used = (
        caches.count(FULL) * PAGE_BYTES * (planned.pages + 1)
        + caches.count(WINDOW) * WINDOW_PAGE_BYTES * (planned.window_pages + 1)
        + caches.count(STATE) * SLOT_BYTES * (planned.state_slots + 1)
    )
    assert used <= 2**power
    assert planned.pages > 0
    assert bool(planned.window_pages) == (WINDOW in caches)
    assert bool(planned.state_slots) == (STATE in caches)


def test_memory_that_windows_cannot_use_goes_to_full_layers():
    planned = layout([FULL, WINDOW], 3_000_000)
    assert planned.pages > 10 * planned.window_pages


def test_max_total_tokens_counts_usable_tokens():
    assert layout([FULL], 10**9, max_total_tokens=160).pages == 10


@pytest.mark.parametrize(
    ("budget", "flags", "remedy"),
    [
        (1500, {}, "--mem-fraction-static"),
        (50_000, {"max_total_tokens": 10**6}, "--max-total-tokens 1000000 does not fit"),
        (50_000, {"max_mamba_cache_size": 100}, "100 state slots"),
    ],
)
def test_too_little_memory_names_the_remedy(budget, flags, remedy):
    with pytest.raises(ConfigError, match=remedy):
        layout([FULL, STATE], budget, **flags)
