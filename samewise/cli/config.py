"""`samewise config`: every resolved argument, and the rule that chose it."""

import json
from typing import Any

import click

from samewise.args import Context, ServerArgs, resolve
from samewise.cli.options import server_options
from samewise.cli.output import print_table
from samewise.contracts.platform import GIB, assume_platform


@click.command()
@server_options
@click.option("--assume-platform", "assumed", metavar="cpu|smNN", help="Answer for another device.")
@click.option("--json", "as_json", is_flag=True, help="Print {field: {value, source}}.")
def command(args: ServerArgs, assumed: str | None, as_json: bool) -> None:
    """Show every resolved argument and its source. No weights are loaded."""
    context = resolve(args, assume_platform(assumed) if assumed else None, weights=False)
    values, plan = context.shown_args(), _quantization_plan(context)
    if as_json:
        entries = {n: {"value": value, "source": context.sources[n]} for n, value in values.items()}
        if plan:
            entries["quantization_plan"] = {"value": plan, "source": "quantization"}
        click.echo(json.dumps(entries, indent=2))
        return
    click.echo(f"{context.model.architecture} on {context.platform.describe()}\n")
    rows = [(name, context.sources[name], value) for name, value in values.items()]
    print_table(("argument", "source", "value"), rows)
    if plan:
        click.echo(f"\nThe quantized weights take {plan['bytes'] / GIB:.2f} GiB.\n")
        print_table(
            ("modules", "count", "scheme", "fast here", "MiB"),
            [
                (row["modules"], row["count"], row["scheme"], row["fast"], row["bytes"] / 2**20)
                for row in plan["modules"]
            ],
        )
    if not context.args.enable_deterministic_inference:
        click.echo("\nDeterminism is off: an answer may change with the batch and the cache.")


def _quantization_plan(context: Context) -> dict[str, Any] | None:
    if not (context.args.quantization or context.args.quantization_rules):
        return None
    from samewise.models import list_modules
    from samewise.models.precision import Precision

    return Precision(context, list_modules(context.model)).describe()
