"""Where later requests are likely to resume, so that a state or a window is kept there."""

# A later request may share a little less than expected: a stop string cuts the end of a
# generation, and a thinking template rewrites the end of a prompt. So each point has a second one
# this far before it, and this is the most that such a request recomputes.
MARGIN = 64


class ResumePoints:
    """The positions of one request that are worth keeping, met in ascending order."""

    def __init__(self, start: int, prompt_length: int, interval: int) -> None:
        self._last = prompt_length - 1  # a repeated prompt must recompute its last token
        self._interval = interval
        self._branches = [self._last - MARGIN, self._last]
        self.next = self._after(start)

    def add_branch(self, position: int, computed: int) -> None:
        """Another request shares the tokens before `position`."""
        self._branches = sorted({*self._branches, position - MARGIN, position})
        self.next = self._after(computed)

    def take(self, end: int) -> list[int]:
        """The points up to `end` that have not been taken yet."""
        points = []
        while self.next <= end:
            points.append(self.next)
            self.next = self._after(self.next)
        return points

    def is_passing(self, point: int) -> bool:
        """Whether this point only matters if the generation ends soon after it."""
        return point > self._last and point % self._interval != 0

    def _after(self, position: int) -> int:
        if position < self._last:
            point = next(branch for branch in self._branches if branch > position)
        else:
            point = position + MARGIN - (position - self._last) % MARGIN
        return min(point, position + self._interval - position % self._interval)
