"""The prefix tree: one node for each page, with window pages and state snapshots hung on it."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakValueDictionary

from samewise.cache.pool import Pool
from samewise.contracts.cache import NULL_PAGE, NULL_SLOT, CacheLayout

Tokens = tuple[int, ...]
_tokens_of = attrgetter("tokens")


class Node:
    """A page of tokens. Only a leaf has fewer than a whole page, and a root has none."""

    __slots__ = (
        "__weakref__", "children", "keeps_window", "page", "parent", "states", "tokens",
        "window_page",
    )  # fmt: skip

    def __init__(self, parent: "Node | None", tokens: Tokens, page: int) -> None:
        self.parent = parent
        self.tokens = tokens
        self.page = page
        self.window_page = NULL_PAGE
        self.keeps_window = False  # a resume point needs the window page
        # Sorted, so the child that shares most with some tokens is next to where they would go.
        self.children: list[Node] = []
        # Snapshots, by the tokens (less than a page) between this node's end and the snapshot.
        self.states: dict[Tokens, int] = {}


class Hit(NamedTuple):
    nodes: list[Node]  # the root, then the node of each matched page
    matched: int  # tokens that the tree has seen
    length: int  # tokens after which every kind of cache can resume
    state: int


class RadixTree:
    """Holders release a path from its deep end, so the oldest evictable page is always a leaf."""

    def __init__(self, layout: CacheLayout) -> None:
        self._layout = layout
        self.pages: Pool[Node] = Pool(layout.pages, self._remove)
        self.window_pages: Pool[Node] = Pool(layout.window_pages, self._remove_window)
        self.state_slots: Pool[tuple[Node, Tokens]] = Pool(layout.state_slots, self._remove_state)
        # A salt's root lives as long as anything hangs on it.
        self._roots: WeakValueDictionary[str | None, Node] = WeakValueDictionary()

    def match(self, salt: str | None, tokens: list[int], limit: int) -> Hit:
        """Find the deepest point in `tokens[:limit]` from which a request can go on."""
        size = self._layout.page_size
        nodes, matched = [self._roots.setdefault(salt, Node(None, (), NULL_PAGE))], 0
        for start in range(0, limit, size):
            wanted = tuple(tokens[start : min(start + size, limit)])
            child, shared = _closest_child(nodes[-1], wanted)
            if child is not None:
                nodes.append(child)
                matched += shared
            if shared < size:
                break
        length, state = matched, NULL_SLOT
        while True:  # fall back until one point has both a snapshot and its whole window
            if self._layout.state_slots:
                length, state = self._last_snapshot(nodes, tokens, length)
            gap = self._last_window_gap(nodes, length)
            if gap is None:
                return Hit(nodes, matched, length, state)
            length = gap * size

    def insert(self, parent: Node, tokens: Tokens, page: int, window_page: int) -> Node:
        """Keep these pages, or return the node that has the same whole page of tokens already."""
        siblings = parent.children
        index = bisect_left(siblings, tokens, key=_tokens_of)
        nearby = siblings[max(0, index - 1) : index + 1]
        # The node replaces the leaves that it covers, such as this page when it had fewer tokens.
        covered = [other for other in nearby if tokens[: len(other.tokens)] == other.tokens]
        known = bool(covered) and len(covered[-1].tokens) == self._layout.page_size
        node = covered.pop() if known else Node(parent, tokens, page)
        if (own := self.pages.owners.get(page)) and own not in covered:
            covered.append(own)
        for leaf in covered:
            node.keeps_window |= leaf.keeps_window
            self._remove(leaf)
        if not known:
            self.pages.owners[page] = node
            insort(siblings, node, key=_tokens_of)
        if window_page != NULL_PAGE and node.window_page == NULL_PAGE:
            node.window_page = window_page
            self.window_pages.owners[window_page] = node
        return node

    def insert_state(self, node: Node, tail: Tokens, slot: int) -> None:
        if node.states.setdefault(tail, slot) == slot:
            self.state_slots.owners[slot] = node, tail
        self.state_slots.evict_last(node.states[tail])

    def first_window_page(self, position: int) -> int:
        """The index of the oldest page that a row at this position attends to."""
        return max(0, position - self._layout.window + 1) // self._layout.page_size

    def _last_snapshot(self, nodes: list[Node], tokens: list[int], end: int) -> tuple[int, int]:
        size = self._layout.page_size
        for depth in range(end // size, -1, -1):
            if states := nodes[depth].states:
                start = depth * size
                for position in range(min(end, start + size - 1), start - 1, -1):
                    if slot := states.get(tuple(tokens[start:position])):
                        return position, slot
        return 0, NULL_SLOT

    def _last_window_gap(self, nodes: list[Node], end: int) -> int | None:
        """The last page that resuming at `end` needs and the window pool has lost."""
        if self._layout.window:
            pages = range(self.first_window_page(end), -(-end // self._layout.page_size))
            for index in reversed(pages):
                if nodes[index + 1].window_page == NULL_PAGE:
                    return index
        return None

    def _remove(self, leaf: Node) -> None:
        assert leaf.parent is not None and not leaf.children
        siblings = leaf.parent.children
        del siblings[bisect_left(siblings, leaf.tokens, key=_tokens_of)]
        self.pages.forget(leaf.page)
        if leaf.window_page != NULL_PAGE:
            self._remove_window(leaf)
        for slot in leaf.states.values():
            self.state_slots.forget(slot)

    def _remove_window(self, node: Node) -> None:
        self.window_pages.forget(node.window_page)
        node.window_page, node.keeps_window = NULL_PAGE, False

    def _remove_state(self, owner: tuple[Node, Tokens]) -> None:
        node, tail = owner
        self.state_slots.forget(node.states.pop(tail))


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))


def _closest_child(node: Node, tokens: Tokens) -> tuple[Node | None, int]:
    """The child that starts with the most of `tokens`, and how many that is."""
    children = node.children
    index = bisect_left(children, tokens, key=_tokens_of)
    if index < len(children) and children[index].tokens == tokens:
        return children[index], len(tokens)
    best, most = None, 0
    for child in children[max(0, index - 1) : index + 1]:
        if (shared := common_length(child.tokens, tokens)) > most:
            best, most = child, shared
    return best, most
