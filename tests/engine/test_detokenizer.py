"""Text and stop strings, against a search of the whole text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samewise.contracts.messages import Finish, Generate, Logprob, Progress, Sampling
from samewise.engine.detokenizer import Detokenizer
from samewise.engine.generation import Generation

TEXTS = st.text("ab é🦜", max_size=20)
STOPS = st.lists(st.text("ab é🦜", min_size=1, max_size=4), max_size=3)


def cut(whole, data):
    places = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=12)))
    return [whole[a:b] for a, b in zip([0, *places], [*places, len(whole)], strict=True)]


def generate(pieces, steps, stops=(), keep_stop=False, **sampling):
    """Token i is pieces[i]. Gives the generation and each step's text."""
    command = Generate(id=0, prompt=[0], sampling=Sampling(**sampling), logprobs=True)
    generation = Generation(command, Detokenizer(pieces.__getitem__, frozenset(), stops, keep_stop))
    texts = []
    for step in steps:
        generation.advance(Progress(0, step, [Logprob(-token) for token in step]))
        texts.append(generation.read().text)
    generation.advance(Progress(0, [], finish=Finish(reason="length")))
    return generation, [*texts, generation.read().text]


@given(st.binary(max_size=12) | TEXTS.map(str.encode), st.data())
def test_any_bytes_split_anywhere_give_the_text_of_the_whole(raw, data):
    pieces = cut(raw, data)
    _, texts = generate(pieces, [[token] for token in range(len(pieces))])
    assert "".join(texts) == raw.decode(errors="replace")


@given(TEXTS, STOPS, st.booleans(), st.data())
def test_the_first_stop_to_end_cuts_everything_whatever_the_steps(text, stops, keep_stop, data):
    pieces = cut(text.encode(), data)
    steps = cut(list(range(len(pieces))), data)
    generation, texts = generate(pieces, steps, stops, keep_stop)

    ends = [(text.find(stop) + len(stop), -len(stop), stop) for stop in stops if stop in text]
    if not ends:
        assert ("".join(texts), generation.finish.reason) == (text, "length")
        return
    end, _, stop = min(ends)
    needed = text[:end].encode()
    count = next(n for n in range(len(pieces) + 1) if b"".join(pieces[:n]).startswith(needed))
    assert "".join(texts) == text[: end if keep_stop else end - len(stop)]
    assert generation.tokens == list(range(count))
    assert [-logprob.value for logprob in generation.logprobs] == generation.tokens
    assert (generation.finish.reason, generation.matched) == ("stop", stop)


def test_text_is_held_only_while_it_could_become_a_stop():
    _, texts = generate([b"xa", b"b", b"d", b"a"], [[0], [1], [2], [3]], ["abc"])
    assert texts == ["x", "", "abd", "", "a"]


def test_a_stop_string_before_the_minimum_length_is_ordinary_text():
    pieces = [b"a..", b"b", b".c"]
    generation, texts = generate(pieces, [[0, 1, 2]], ["."], min_new_tokens=2)
    assert ("".join(texts), generation.tokens) == ("a..b", [0, 1, 2])


@pytest.mark.parametrize(("keep_stop", "text"), [(False, "a"), (True, "ab")])
def test_a_stop_token_counts_but_is_trimmed(keep_stop, text):
    ids = frozenset({1})
    generation, texts = generate([b"a", b"b"], [[0, 1]], keep_stop=keep_stop, stop_token_ids=ids)
    assert ("".join(texts), generation.tokens, generation.matched) == (text, [0, 1], 1)
