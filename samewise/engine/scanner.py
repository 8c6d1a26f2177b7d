"""Finds strings in text that arrives in pieces."""

from collections.abc import Iterable


class Scanner:
    """Passes text on, but holds back any tail that could be the start of a marker."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = sorted(markers, key=len)
        self._initials = {marker[0] for marker in self._markers}
        self._held = ""

    def feed(self, piece: str) -> tuple[str, str | None, str]:
        """Returns the text before the marker that ends first, that marker, and the rest."""
        text, self._held = self._held + piece, ""
        if self._initials.isdisjoint(text):
            return text, None, ""
        found, end = None, len(text)
        for marker in self._markers:  # on a tie the longest wins, as it comes last
            if (start := text.find(marker, 0, end)) >= 0:
                found, end = marker, start + len(marker)
        if found:
            return text[: end - len(found)], found, text[end:]
        for start in range(max(0, len(text) - len(self._markers[-1])), len(text)):
            tail = text[start:]
            if tail[0] in self._initials and any(m.startswith(tail) for m in self._markers):
                self._held = tail
                return text[:start], None, ""
        return text, None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
