from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from samewise.cli.options import INPUT_FILE
from samewise.cli.output import json_option, print_table, save_json
from samewise.cli.remote import remote_options
from samewise.contracts.prompts import read_prompts


@click.command(context_settings={"show_default": True})
@remote_options(api="chat")
@click.option("--prompts", type=INPUT_FILE, help="A JSONL prompt file.  [default: 24 built in]")
@click.option("--num-prompts", type=click.IntRange(1), default=24, help="At most this many.")
@click.option("--max-tokens", type=click.IntRange(1), default=64)
@click.option("--concurrency", type=click.IntRange(2), default=32, help="Requests in a batch.")
@click.option("--seed", type=int, default=1, help="Sent with every request.")
@json_option
def command(json_path: Path | None, **values: Any) -> None:
    """Check that a server answers alike alone, cached and batched.

    The exit status is 1 if any answer or logprob differs.
    """
    import asyncio

    report = asyncio.run(_check(SimpleNamespace(**values)))
    print_table(
        ("against alone", "answers differ", "logprobs differ", "largest by", "cached tokens"),
        [(title, *_cells(run, report["prompts"])) for title, run in report["runs"].items()],
    )
    save_json(report, json_path)
    if not report["identical"]:
        raise click.ClickException("this server's answers depend on more than the request")
    click.echo("\nNothing differs.")


async def _check(flags: SimpleNamespace) -> dict[str, Any]:
    from samewise.evals.client import connect
    from samewise.evals.determinism import builtin_prompts, check_determinism

    if flags.prompts:
        prompts = [prompt.turns[0] for prompt in read_prompts(flags.prompts, flags.num_prompts)]
    else:
        prompts = builtin_prompts()[: flags.num_prompts]
    async with connect(flags.url, flags.api_key) as client:
        settings = {
            "model": flags.model or await client.model_name(),
            "max_tokens": flags.max_tokens,
            "temperature": flags.temperature,
            "seed": flags.seed,
            **flags.extra_body,
        }
        return await check_determinism(client, flags.api, prompts, settings, flags.concurrency)


def _cells(run: dict[str, Any], prompts: int) -> tuple[object, ...]:
    logprobs = ("not given", "-")
    if run["logprobs_differ"] is not None:
        logprobs = (f"{run['logprobs_differ']} of {prompts}", f"{run['largest_difference']:.3g}")
    return f"{run['answers_differ']} of {prompts}", *logprobs, run["cached_tokens"]
