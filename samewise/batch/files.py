"""A job's input and output. Results keep the input's order, so the output is its own journal."""

import fcntl
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

import msgspec

from samewise.batch.items import NULL, Item, Result, custom_id_of
from samewise.contracts.errors import ConfigError
from samewise.engine import limits

_REMEMBER = "INSERT OR IGNORE INTO ids VALUES (?)"


def read_lines(path: Path) -> Iterator[str]:
    """Each line that is not blank. An overlong one is cut, but left long enough to be refused."""
    # Bytes that are not UTF-8 survive as surrogates, and fail their own line only.
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        while line := file.readline(limits.BODY_BYTES + 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = file.readline(limits.BODY_BYTES)
            if len(line) <= limits.BODY_BYTES:
                line = line.removeprefix("\ufeff").strip()
            if line:
                yield line


def mark_repeats(lines: Iterable[str]) -> Iterator[Item]:
    # SQLite keeps a nameless database in a temporary file, so memory does not grow with the job.
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")
        for line in lines:
            name = custom_id_of(line)
            added = name is None or seen.execute(_REMEMBER, (name,)).rowcount
            yield Item(line, repeated=not added)


def foreign_output(path: Path, done: int) -> ConfigError:
    return ConfigError(
        f"{path} is not this job's output: its result {done + 1} is of another input, model or"
        " settings. Name a new file, or delete it to start again"
    )


class Journal:
    """The output file, locked against a second run."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise ConfigError(f"the output {path} must be a file, so that the job can resume")
        self._path, self._file = path, path.open("a+b")
        self.results = self.failures = 0
        self.first_failure = ""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ConfigError(f"another job is writing {path}") from None

    def resume(self, items: Iterator[Item], id_of: Callable[[Item], str]) -> Iterator[Item]:
        """The items that have no result yet. The file changes only once all of it is known ours."""
        self._file.seek(0)
        intact = 0
        for line in self._file:
            item = next(items, None)
            opening = b'{"id":"%s"' % id_of(item).encode() if item else b""
            if item is None or not opening.startswith(line[: len(opening)]):
                raise foreign_output(self._path, self.results)
            if not line.endswith(b"\n"):  # a kill cut it short
                self._file.truncate(intact)
                return chain([item], items)
            try:
                self._count(msgspec.json.decode(line, type=Result))
            except msgspec.DecodeError:
                raise foreign_output(self._path, self.results) from None
            intact += len(line)
        return items

    def write(self, result: Result) -> None:
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self._count(result)

    def close(self) -> None:
        self._file.close()

    def _count(self, result: Result) -> None:
        self.results += 1
        if result.error != NULL:
            self.failures += 1
            if not self.first_failure:
                message = msgspec.json.decode(result.error)["message"]
                self.first_failure = f"request {self.results}: {message}"
