"""Tables and reports, as the commands print and save them."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click


class _OutputFile(click.Path):
    """Checked before a long measurement, so that its report is not lost."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(str(super().convert(value, param, ctx)))
        if not path.parent.is_dir():
            self.fail(f"there is no folder {path.parent}", param, ctx)
        return path


OUTPUT_FILE = _OutputFile(dir_okay=False, writable=True)

json_option = click.option(
    "--json", "json_path", type=OUTPUT_FILE, help="Also write the report to this file."
)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def save_json(report: Any, path: Path | None) -> None:
    if path is not None:
        with click.open_file(path, "w", lazy=True) as file:
            file.write(json.dumps(report, indent=2) + "\n")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return "-" if value is None else str(value)
