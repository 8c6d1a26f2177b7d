import pytest
from msgspec.structs import replace

from samewise.contracts.capabilities import BACKENDS, Needs
from samewise.contracts.platform import Platform


@pytest.mark.parametrize(("sm", "path"), [(90, "whole"), (99, "whole"), (100, "chunked")])
def test_mla_prefill_merges_chunks_only_from_sm_100_and_without_determinism(sm, path):
    assert BACKENDS["flashinfer"].mla_prefill(sm, deterministic=False) == path
    assert {backend.mla_prefill(sm, deterministic=True) for backend in BACKENDS.values()} == {
        "whole"
    }


def test_a_page_size_outside_the_table_is_refused():
    backend = replace(BACKENDS["cpu"], page_sizes=(16, 32))
    needs = Needs(dtype="float32", page_size=16, head_sizes=frozenset({64}), features=frozenset())
    assert backend.objection(needs, Platform()) is None
    assert "--page-size" in backend.objection(replace(needs, page_size=5), Platform())
