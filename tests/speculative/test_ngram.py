from itertools import islice

from hypothesis import given
from hypothesis import strategies as st

from samewise.speculative.ngram import FIRST_RATES, NgramIndex


def test_the_longest_match_wins_over_the_latest():
    assert NgramIndex([1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 1, 2, 3, 4]).propose(2) == [50, 51]
    assert NgramIndex([3, 4, 50, 3, 4, 60, 61, 3, 4]).propose(2) == [60, 61]


def test_new_text_gives_no_draft():
    for tokens in ([1], [1, 2, 3]):
        index = NgramIndex(tokens)
        assert (index.propose(4), list(index.rates())) == ([], [])


def test_a_loop_goes_round():
    assert NgramIndex([9, 1, 2, 1, 2]).propose(5) == [1, 2, 1, 2, 1]


def test_it_finds_its_place_again_after_an_edit():
    passage = list(range(100))
    tokens = [*passage, 200, *passage[:40]]
    index = NgramIndex(tokens)
    assert index.propose(3) == [40, 41, 42]
    tokens += [300, 301]
    assert index.propose(3) == []
    tokens.append(45)
    assert index.propose(3) == [46, 47, 48]


def test_rates_are_learnt_without_drafting():
    tokens = [0]
    index = NgramIndex(tokens)
    for n in range(1, 60):
        tokens += [n, 0]  # what followed 0 never follows it again
        rate = next(index.rates())
    assert rate < FIRST_RATES[0] / 10
    for token in tokens.copy():
        tokens.append(token)
        rates = list(islice(index.rates(), 8))
    assert min(rates) > 0.99


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.data())
def test_a_draft_continues_an_earlier_use_of_the_last_token(text, data):
    start = data.draw(st.integers(1, len(text)))
    tokens = text[:start]
    index = NgramIndex(tokens)
    tokens += text[start:]
    followers = [[text[at + 1]] for at in range(len(text) - 1) if text[at] == text[-1]]
    assert index.propose(1) in (followers or [[]])
