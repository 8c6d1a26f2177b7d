"""What each running request holds, and what it leaves in the tree.

Steps run in the order of their launch. So a step's effects are booked when it is planned, and an
index may be handed out again as soon as the last step that uses it has been launched.
"""

from array import array

from samewise.cache.pool import Pool
from samewise.cache.radix import Hit, Node, RadixTree, Tokens
from samewise.cache.resume import MARGIN, ResumePoints
from samewise.contracts.cache import NULL_PAGE, NULL_SLOT, CacheLayout
from samewise.contracts.plan import StepPlan

MIN_BRANCH = 16  # a branch point that would save fewer tokens is not worth a snapshot


class Sequence:
    """A request as the cache sees it."""

    points: ResumePoints

    def __init__(self, tokens: list[int], salt: str | None) -> None:
        self.tokens = tokens
        self.salt = salt
        self.reset()

    def reset(self) -> None:
        self.computed = 0  # positions that planned steps have covered
        self.pages = array("i")
        self.window_pages = array("i")
        self.first_window_page = 0  # those before it are released
        self.state_source = NULL_SLOT  # has the state after `computed` tokens
        self.state = NULL_SLOT  # the slot that it holds, for the next step to write
        self.nodes: list[Node] = []  # the root, then the node of each whole page in the tree
        self.passed: list[tuple[int, int]] = []  # (resume point, snapshot or the null slot)
        self.settle_at = 0  # `settle` has nothing to do until this much is computed


class Cache:
    def __init__(
        self, layout: CacheLayout, *, reuse: bool, snapshots: bool, track_interval: int
    ) -> None:
        """Without `snapshots`, the only state kept is the one that a request ends with."""
        self.page_size = layout.page_size
        self.has_window, self.has_states = layout.window > 0, layout.state_slots > 0
        # Whether a request can start from one that is still running.
        self.shares_running = reuse and (snapshots or not self.has_states)
        self._reuse = reuse
        self._snapshots = reuse and snapshots and self.has_states
        # Between resume points. Windows that were any closer would add up to the whole context.
        self._interval = track_interval if self.has_states else max(1024, 4 * layout.window)
        # The most pages that one window can touch.
        self._window_span = self._count_pages(layout.window - 1) + 1 if layout.window else 0
        self._tree = tree = RadixTree(layout)
        self._pages, self._windows, self._slots = tree.pages, tree.window_pages, tree.state_slots
        self.pools: dict[str, Pool] = {
            "pages": tree.pages,
            "window_pages": tree.window_pages,
            "state_slots": tree.state_slots,
        }
        self._sources: list[tuple[Pool, int]] = []  # read by the step being planned
        most_pages = layout.pages
        if layout.window_pages < self._window_span:  # a request ends before its window could slide
            most_pages = min(most_pages, layout.window_pages)
        self.max_tokens = most_pages * layout.page_size  # of one request

    def match(self, sequence: Sequence, limit: int) -> Hit:
        return self._tree.match(sequence.salt, sequence.tokens, limit)

    def attach(self, sequence: Sequence, hit: Hit, headroom: int, plan: StepPlan) -> bool:
        """Start from a hit, if all the tokens will fit and leave `headroom` pages."""
        if self.has_states and not self._slots.available:
            return False
        whole, partial = divmod(hit.length, self.page_size)
        sequence.computed, sequence.nodes = hit.length, hit.nodes[: whole + 1]
        sequence.pages.extend(node.page for node in sequence.nodes[1:])
        for page in sequence.pages:
            self._pages.hold(page)
        if self.has_window:
            sequence.first_window_page = first = self._tree.first_window_page(hit.length)
            sequence.window_pages.extend([NULL_PAGE] * first)
            for node in sequence.nodes[first + 1 :]:
                self._windows.hold(node.window_page)
                sequence.window_pages.append(node.window_page)
        if hit.state != NULL_SLOT:
            self._slots.hold(hit.state)
            sequence.state = sequence.state_source = hit.state
        if not self._has_room(sequence, headroom):
            self.release(sequence, keep=False)
            return False
        self._keep_window(hit.nodes, hit.length)
        if partial:
            self._copy_page(sequence, hit.nodes[whole + 1], plan)
        sequence.points = ResumePoints(hit.length, len(sequence.tokens), self._interval)
        if hit.matched - hit.length >= MIN_BRANCH:
            sequence.points.add_branch(hit.matched, hit.length)
        return True

    def reserve(self, sequence: Sequence, rows: int) -> int:
        """Take what the next `rows` rows will write to, and return how many of them have it."""
        room = len(sequence.pages) * self.page_size - sequence.computed
        if rows > room:
            count = min(self._count_pages(rows - room), self._pages.available)
            if self.has_window:
                count = min(count, self._windows.available)
                sequence.window_pages.extend(self._windows.take() for _ in range(count))
            sequence.pages.extend(self._pages.take() for _ in range(count))
            rows = min(rows, room + count * self.page_size)
        if self.has_states and rows:
            if sequence.state == NULL_SLOT:
                sequence.state = self._slots.take()
            elif sequence.state in self._slots.owners:
                sequence.state = self._fork(self._slots, sequence.state)
        return rows

    def trim(self, sequence: Sequence, rows: int) -> None:
        """Give back what was reserved beyond the next `rows` rows."""
        for _ in range(len(sequence.pages) - self._count_pages(sequence.computed + rows)):
            self._pages.release(sequence.pages.pop())
            if self.has_window:
                self._windows.release(sequence.window_pages.pop())

    def advance(self, sequence: Sequence, rows: int) -> list[tuple[int, int]]:
        """Book reserved rows, and return the (row, slot) states that they must write."""
        start = sequence.computed
        sequence.computed = end = start + rows
        sequence.state_source = sequence.state
        saves = [(rows - 1, sequence.state)] if self.has_states else []
        if end >= sequence.points.next:
            sequence.settle_at = 0
            # The deepest points are worth the most, so they have the first claim on slots.
            for point in reversed(sequence.points.take(end)):
                slot = NULL_SLOT
                if self._snapshots and point == end:
                    self._slots.hold(slot := sequence.state)
                elif self._snapshots and self._slots.available:
                    saves.append((point - start - 1, slot := self._slots.take()))
                sequence.passed.append((point, slot))
            saves.reverse()
        return saves

    def release_sources(self) -> None:
        """The planned step is launched, so what it copies from may be overwritten."""
        for pool, index in self._sources:
            pool.release(index)
        self._sources.clear()

    def settle(self, sequence: Sequence) -> None:
        """Share what launched steps compute. Their input tokens must be known by now."""
        if self._reuse:
            self._publish(sequence, with_tail=bool(sequence.passed))
        if self.has_window:
            self._slide_window(sequence)
        sequence.passed.clear()
        sequence.settle_at = (sequence.computed // self.page_size + 1) * self.page_size

    def release(self, sequence: Sequence, keep: bool = True) -> None:
        """Let go of everything, after leaving it in the tree if `keep`."""
        if keep and self._reuse and sequence.computed:
            self._keep_window(self._publish(sequence, with_tail=True), sequence.computed)
            if sequence.state != NULL_SLOT:
                self._tree.insert_state(*self._locate(sequence, sequence.computed), sequence.state)
        for slot in [*(slot for _, slot in sequence.passed), sequence.state]:
            if slot != NULL_SLOT:
                self._slots.release(slot)
        for page in reversed(sequence.window_pages[sequence.first_window_page :]):
            self._windows.release(page)
        for page in reversed(sequence.pages):
            self._pages.release(page)
        sequence.reset()

    def flush(self) -> None:
        for pool in self.pools.values():
            pool.flush()

    def count_available(self) -> list[int]:
        return [pool.available for pool in self.pools.values()]

    def check_idle(self) -> None:
        for name, pool in self.pools.items():
            if leaked := pool.size - pool.available:
                raise RuntimeError(f"{leaked} {name} are in use although no request is running")

    def _count_pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _has_room(self, sequence: Sequence, headroom: int) -> bool:
        missing = self._count_pages(len(sequence.tokens)) - len(sequence.pages)
        if self._pages.available < missing + headroom:
            return False
        held = len(sequence.window_pages) - sequence.first_window_page
        missing = max(1, min(missing, self._window_span - held))
        return not self.has_window or self._windows.available >= missing + headroom

    def _fork(self, pool: Pool, source: int) -> int:
        """Trade a held index that the tree keeps for one to write to: itself, if none is left."""
        pool.release(source)
        target = pool.take()
        if target != source:
            pool.hold(source)
            self._sources.append((pool, source))
        return target

    def _copy_page(self, sequence: Sequence, node: Node, plan: StepPlan) -> None:
        """A hit ends inside this node, so the request writes on in a copy of its page."""
        kinds = [
            (self._windows, node.window_page, sequence.window_pages, plan.window_page_copies),
            (self._pages, node.page, sequence.pages, plan.page_copies),
        ]
        for pool, source, table, copies in kinds:
            if source != NULL_PAGE:
                pool.hold(source)
                table.append(self._fork(pool, source))
                if table[-1] != source:
                    copies.append((source, table[-1]))

    def _publish(self, sequence: Sequence, with_tail: bool) -> list[Node]:
        """Return the path of nodes, which ends in a part of a page only `with_tail`."""
        size = self.page_size
        path = nodes = sequence.nodes
        end = sequence.computed if with_tail else sequence.computed // size * size
        for index in range(len(nodes) - 1, self._count_pages(end)):
            tokens = tuple(sequence.tokens[index * size : min(end, (index + 1) * size)])
            window_page = sequence.window_pages[index] if self.has_window else NULL_PAGE
            node = self._tree.insert(nodes[-1], tokens, sequence.pages[index], window_page)
            if len(tokens) < size:
                path = [*nodes, node]
                break
            nodes.append(node)
            _share(self._pages, sequence.pages, index, node.page)
            if self.has_window:
                _share(self._windows, sequence.window_pages, index, node.window_page)
        while sequence.passed:
            self._publish_point(sequence, path, *sequence.passed.pop())
        return path

    def _publish_point(self, sequence: Sequence, path: list[Node], point: int, slot: int) -> None:
        """Keep a point's snapshot and window, and offer up one that the generation has outrun."""
        if slot != NULL_SLOT:
            self._tree.insert_state(*self._locate(sequence, point), slot)
            self._slots.release(slot)
        if not sequence.points.is_passing(point):
            self._keep_window(path, point)
        elif sequence.points.is_passing(outlived := point - 2 * MARGIN):
            node, tail = self._locate(sequence, outlived)
            self._slots.evict_first(node.states.get(tail, NULL_SLOT))

    def _locate(self, sequence: Sequence, position: int) -> tuple[Node, Tokens]:
        depth = position // self.page_size
        return sequence.nodes[depth], tuple(sequence.tokens[depth * self.page_size : position])

    def _keep_window(self, path: list[Node], point: int) -> None:
        """Put off evicting the window pages that resuming at `point`, or just before it, needs."""
        if self.has_window:
            first = self._tree.first_window_page(point - MARGIN)
            for node in path[first + 1 : self._count_pages(point) + 1]:
                node.keeps_window = True
                self._windows.evict_last(node.window_page)

    def _slide_window(self, sequence: Sequence) -> None:
        first = self._tree.first_window_page(sequence.computed)
        for index in range(sequence.first_window_page, first):
            self._windows.release(sequence.window_pages[index])
            sequence.window_pages[index] = NULL_PAGE
            # Reuse pages that no resume point can need first, or one long request evicts all.
            outlived = index - self._count_pages(MARGIN)
            if self._reuse and outlived >= 0 and not sequence.nodes[outlived + 1].keeps_window:
                self._windows.evict_first(sequence.nodes[outlived + 1].window_page)
        sequence.first_window_page = first


def _share(pool: Pool, table: "array[int]", index: int, page: int) -> None:
    """Use the tree's page in place of an equal one that was computed beside it."""
    if table[index] != page:
        pool.hold(page)
        pool.release(table[index])
        table[index] = page
