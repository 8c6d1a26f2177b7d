"""Requests and results as Arrow tables, for Parquet and for Ray."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from samewise.batch.items import NULL, Item, Result
from samewise.contracts.errors import ConfigError

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise ConfigError("Parquet and Ray need the extra: pip install 'samewise[ray]'") from None

T = TypeVar("T")

# Responses differ in shape from row to row, so they are kept as JSON text.
RESULTS = pa.schema([(name, pa.string()) for name in Result.__struct_fields__])
_ROWS_AT_ONCE = 1024


def to_item(row: dict[str, Any]) -> Item:
    """A row holds a line as `text`, or its fields as columns, with `body` a struct or JSON."""
    if "text" in row and "body" not in row:
        text = row["text"] or ""
        if isinstance(text, bytes):
            text = text.decode(errors="surrogateescape")
        return Item(text.removeprefix("\ufeff").strip(), bool(row.get("repeated")))
    fields = _without_nulls(row)
    if isinstance(fields.get("body"), str):
        with suppress(ValueError, RecursionError):  # left as text, it is refused as no object
            fields["body"] = json.loads(fields["body"])
    return Item(json.dumps(fields, default=str))


def from_items(items: list[Item]) -> pa.Table:
    texts = [item.text.encode(errors="surrogateescape") for item in items]
    return pa.table({"text": texts, "repeated": [item.repeated for item in items]})


def from_results(results: Iterable[Result]) -> pa.Table:
    def text(value: Raw) -> str | None:
        return None if value == NULL else bytes(value).decode()

    rows = [
        msgspec.structs.asdict(result)
        | {"response": text(result.response), "error": text(result.error)}
        for result in results
    ]
    return pa.Table.from_pylist(rows, RESULTS)


def to_result(row: dict[str, Any]) -> Result:
    response, error = (Raw(row[name]) if row[name] else NULL for name in ("response", "error"))
    return Result(row["id"], row["custom_id"], response, error)


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:  # Arrow reports damaged data as either
        raise ConfigError(f"cannot read {path} as Parquet: {error}") from None


def write_results(results: Iterable[Result], path: Path) -> None:
    with pq.ParquetWriter(path, RESULTS) as file:
        for chunk in chunks(results, _ROWS_AT_ONCE):
            file.write_table(from_results(chunk))


def chunks(values: Iterable[T], size: int) -> Iterator[list[T]]:
    values = iter(values)
    while chunk := list(islice(values, size)):
        yield chunk


def _without_nulls(value: Any) -> Any:
    """A struct column gives each row every field that any row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
