"""A whole job: skip what has been answered, answer the rest, and write as it goes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, zip_longest
from pathlib import Path

import msgspec
from tqdm import tqdm

from samewise.args import ServerArgs
from samewise.batch.files import Journal, foreign_output, mark_repeats, read_lines
from samewise.batch.items import Item, Job, Result
from samewise.batch.local import answer_locally
from samewise.contracts.errors import ConfigError

# Gives `write` one result for each item, in order.
Answerer = Callable[[ServerArgs, Iterable[Item], Callable[[Result], None]], None]


def run_batch(
    args: ServerArgs, source: Path, target: Path, answerer: Answerer = answer_locally
) -> str:
    """Run or resume a job between JSONL or Parquet files, and say how it went."""
    try:
        if target.exists() and target.samefile(source):
            raise ConfigError(f"the output {target} is the input. Name another file")
        if target.suffix == ".parquet":
            return _run_to_parquet(args, source, target, answerer)
        with closing(Journal(target)) as journal:
            return _run(args, source, journal, answerer)
    except OSError as error:
        raise ConfigError(f"cannot use {error.filename or target}: {error.strerror}") from None


def _run(args: ServerArgs, source: Path, journal: Journal, answerer: Answerer) -> str:
    total = sum(1 for _ in _lines(source)) if source.is_file() else None  # a pipe is read once
    items = journal.resume(mark_repeats(_lines(source)), Job(args).id_of)
    earlier = journal.results
    if first := next(items, None):
        with tqdm(total=total, initial=earlier, unit="request", smoothing=0, mininterval=1) as bar:

            def write(result: Result) -> None:
                journal.write(result)
                bar.update()

            answerer(args, chain([first], items), write)
    summary = f"{journal.results - journal.failures} of {journal.results} requests answered"
    if earlier:
        summary += f" ({earlier} results are from an earlier run)"
    if journal.failures:
        summary += f". The first error is in {journal.first_failure}"
    return summary


def _run_to_parquet(args: ServerArgs, source: Path, target: Path, answerer: Answerer) -> str:
    """Parquet cannot be appended to, so the results gather in a JSONL file beside it."""
    from samewise.batch import tables

    if target.exists():
        ids = map(Job(args).id_of, mark_repeats(_lines(source)))
        for done, (name, row) in enumerate(zip_longest(ids, tables.read_rows(target))):
            if row is None or row.get("id") != name:
                raise foreign_output(target, done)
        return f"{target} is complete already"
    gathered, unfinished = (target.with_name(f"{target.name}.{end}") for end in ("partial", "tmp"))
    with closing(Journal(gathered)) as journal:
        summary = _run(args, source, journal, answerer)
        with gathered.open("rb") as lines:
            tables.write_results(map(msgspec.json.Decoder(Result).decode, lines), unfinished)
        unfinished.rename(target)
        gathered.unlink()
    return summary


def _lines(source: Path) -> Iterator[str]:
    if source.suffix != ".parquet":
        return read_lines(source)
    from samewise.batch import tables

    return (tables.to_item(row).text for row in tables.read_rows(source))
