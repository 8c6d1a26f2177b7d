"""Drafts looked up in the request's own text."""

from collections.abc import Iterator

ORDERS = (4, 2, 1)  # the lengths of text that are looked up, best first
LONG_MATCH = 16
# The chance that a match goes on for one more token, by its length: 1, 2-3, 4-7, 8-15 and more.
FIRST_RATES = (0.1, 0.3, 0.55, 0.75, 0.9)
LEARNING_RATE = 0.1


class NgramIndex:
    """Follows an earlier passage that the end of the text repeats.

    Each new token shows whether the guess for it was right, so the rates are learnt even while
    nothing is drafted.
    """

    def __init__(self, tokens: list[int]) -> None:
        """The caller goes on appending to `tokens`."""
        self._tokens = tokens
        self._seen = len(tokens) - 1
        self._source = 0  # the position of the token that is expected to come again
        self._matched = 0  # the number of tokens before it that equal the end of the text
        self._rates = list(FIRST_RATES)
        self._follower: dict[tuple[int, ...], int] = {}  # the position after an n-gram's last use
        for order in ORDERS:
            grams = zip(*(tokens[offset:-1] for offset in range(order)), strict=False)
            self._follower.update(zip(grams, range(order, len(tokens)), strict=True))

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
        tokens, follower = self._tokens, self._follower
        for end in range(self._seen + 1, len(tokens) + 1):
            if self._matched:
                right = tokens[self._source] == tokens[end - 1]
                kind = _length_class(self._matched)
                self._rates[kind] += LEARNING_RATE * (right - self._rates[kind])
                self._source += 1
                self._matched = self._matched + 1 if right else 0
            recent = tuple(tokens[max(0, end - ORDERS[0]) : end])
            for order in ORDERS:
                if order <= end:
                    gram = recent[-order:]
                    if not self._matched and gram in follower:
                        self._source, self._matched = follower[gram], order
                    follower[gram] = end
        self._seen = len(tokens)


def _length_class(matched: int) -> int:
    return min(matched, LONG_MATCH).bit_length() - 1
