"""Drafts looked up in the request's own text."""

from collections.abc import Iterator

# Runs of tokens are packed into integers, which the garbage collector need not visit.
BITS = 21
ONE, TWO, FOUR = ((1 << BITS * tokens) - 1 for tokens in (1, 2, 4))
LONG_MATCH = 16
# The chance that a match goes on for one more token, by its length: 1, 2-3, 4-7, 8-15 and more.
FIRST_RATES = (0.1, 0.3, 0.55, 0.75, 0.9)
LEARNING_RATE = 0.05


class NgramIndex:
    """Follows an earlier passage that the end of the text repeats.

    The next token shows whether a guess was right, so the rates are learnt even while nothing is
    drafted.
    """

    def __init__(self, tokens: list[int]) -> None:
        """The caller goes on appending to `tokens`."""
        self._tokens = tokens
        self._seen = 0
        self._recent = 0  # the last four tokens
        # The position after the last use of each run of four, two and one tokens.
        self._follower: dict[int, int] = {}
        self._source = 0  # the position of the token that is expected to come again
        self._matched = 0  # the number of tokens before it that equal the end of the text
        self._rates = list(FIRST_RATES)

    def rates(self) -> Iterator[float]:
        """For each further proposal, the chance that it is right if those before it are."""
        self._catch_up()
        matched = self._matched
        while matched:
            yield self._rates[_length_class(matched)]
            matched += 1

    def propose(self, count: int) -> list[int]:
        self._catch_up()
        if not self._matched:
            return []
        # A passage that runs into the end of the text is a loop, and goes round again.
        passage = self._tokens[self._source : self._source + count]
        return (passage * -(-count // len(passage)))[:count]

    def _catch_up(self) -> None:
        if new := self._tokens[self._seen :]:
            self._follow(new)
            self._index(new)
            if not self._matched:
                self._look_up()

    def _follow(self, new: list[int]) -> None:
        for token in new:
            if not self._matched:
                return
            right, kind = self._tokens[self._source] == token, _length_class(self._matched)
            self._rates[kind] += LEARNING_RATE * (right - self._rates[kind])
            self._source += 1
            self._matched = self._matched + 1 if right else 0

    def _index(self, new: list[int]) -> None:
        follower, recent = self._follower, self._recent
        for position, token in enumerate(new, self._seen):
            follower[recent] = follower[recent & TWO] = follower[recent & ONE] = position
            recent = (recent << BITS | token + 1) & FOUR
        self._recent, self._seen = recent, self._seen + len(new)

    def _look_up(self) -> None:
        find, recent, tokens = self._follower.get, self._recent, self._tokens
        self._source = source = find(recent) or find(recent & TWO) or find(recent & ONE) or 0
        matched, most = 0, min(source, LONG_MATCH)
        while matched < most and tokens[source - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        self._matched = matched


def _length_class(matched: int) -> int:
    return min(matched, LONG_MATCH).bit_length() - 1
