import random
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from samewise.cli.options import INPUT_FILE
from samewise.cli.output import json_option, print_table, save_json
from samewise.cli.remote import remote_options
from samewise.contracts.prompts import read_prompts

_POSITIVE = click.IntRange(1)


@click.command(context_settings={"show_default": True})
@remote_options(api="completions")
@click.option("--num-prompts", type=_POSITIVE, default=32)
@click.option("--concurrency", "--max-concurrency", type=_POSITIVE, default=16)
@click.option(
    "--request-rate",
    type=click.FloatRange(0, min_open=True),
    help="Mean arrivals a second.  [default: all at once]",
)
@click.option("--input-len", type=_POSITIVE, default=128, help="Random words in each prompt.")
@click.option("--shared-prefix-len", type=click.IntRange(0), default=0, help="Words before those.")
@click.option("--prompts", type=INPUT_FILE, help="A JSONL prompt file, in place of random words.")
@click.option("--output-len", type=_POSITIVE, default=64, help="Tokens in each answer.")
@click.option("--seed", type=int, help="Of the prompts.  [default: new, so that none is cached]")
@json_option
def command(json_path: Path | None, **values: Any) -> None:
    """Measure the throughput and latency of an OpenAI-compatible server."""
    import asyncio

    report = asyncio.run(_measure(SimpleNamespace(**values)))
    totals = {k: v for k, v in report.items() if k not in ("latency_ms", "first_error")}
    print_table(("measure", "value"), [(k.replace("_", " "), v) for k, v in totals.items()])
    click.echo()
    latencies = report["latency_ms"]
    print_table(
        ("latency, ms", *latencies["end_to_end"]),
        [(name.replace("_", " "), *spread.values()) for name, spread in latencies.items()],
    )
    save_json(report, json_path)
    if report["failed"]:
        raise click.ClickException(f"{report['failed']} requests failed: {report['first_error']}")


async def _measure(flags: SimpleNamespace) -> dict[str, Any]:
    from samewise.evals.client import connect
    from samewise.evals.load import measure_load, random_prompts

    rng, count = random.Random(flags.seed), flags.num_prompts
    if flags.prompts:
        prompts = [p.turns[0] for p in islice(cycle(read_prompts(flags.prompts, count)), count)]
    else:
        prompts = random_prompts(count, flags.input_len, flags.shared_prefix_len, rng)
    async with connect(flags.url, flags.api_key) as client:
        settings = {
            "model": flags.model or await client.model_name(),
            "max_tokens": flags.output_len,
            "temperature": flags.temperature,
            "ignore_eos": True,
            **flags.extra_body,
        }
        return await measure_load(
            client, flags.api, prompts, settings, flags.concurrency, flags.request_rate, rng
        )
