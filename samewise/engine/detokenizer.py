"""Turns a generation's tokens into text as they come, and watches it for stop strings."""

import codecs
from collections.abc import Callable, Sequence

from samewise.engine.scanner import Scanner

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Its text never holds part of a character, or part of a stop string that goes on to match."""

    def __init__(
        self,
        token_bytes: Callable[[int], bytes],
        hidden: frozenset[int] = frozenset(),
        stops: Sequence[str] = (),
        keep_stop: bool = False,
    ) -> None:
        self._token_bytes = token_bytes
        self._hidden = hidden
        self._utf8 = _Utf8Decoder(errors="replace")
        self._scanner = Scanner(stops) if stops else None
        self.keep_stop = keep_stop
        self.length = 0  # characters decoded, held ones included
        self.matched: str | None = None

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that this token makes final."""
        if token in self._hidden:
            return ""
        piece = self._utf8.decode(self._token_bytes(token))
        self.length += len(piece)
        if self._scanner is None:
            return piece
        text, stop, rest = self._scanner.feed(piece)
        while stop and not may_stop:
            more, next_stop, rest = self._scanner.feed(rest)
            text, stop = text + stop + more, next_stop
        self.matched = stop
        return text + stop if stop and self.keep_stop else text

    def flush(self) -> str:
        """What was held back for a match or a character that never came."""
        if self.matched:
            return ""
        held = self._scanner.flush() if self._scanner else ""
        return held + self._utf8.decode(b"", final=True)
