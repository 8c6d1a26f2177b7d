from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from samewise.args import ServerArgs
from samewise.cli.options import INPUT_FILE, SERVER_ONLY, server_options
from samewise.cli.output import OUTPUT_FILE, json_option, print_table, save_json
from samewise.cli.remote import json_object, key_option
from samewise.contracts.prompts import read_prompts


@click.command(context_settings={"show_default": True})
@server_options(without=SERVER_ONLY, optional=True)
@click.option(
    "--prompts", type=INPUT_FILE, required=True, help="JSONL: GSM8K, HumanEval, MT-Bench."
)
@click.option("--url", help="A samewise server, in place of --model-path.")
@key_option
@click.option("--num-prompts", "--limit", type=click.IntRange(1), help="Use only the first ones.")
@click.option("--max-tokens", "--max-new-tokens", type=click.IntRange(2), default=256)
@click.option("--temperature", type=click.FloatRange(0), default=0.0)
@click.option("--seed", type=int, default=1, help="Of the sampling.")
@click.option("--chat-template-kwargs", default="{}", callback=json_object, help="A JSON object.")
@click.option("--concurrency", type=click.IntRange(1), default=1, help="Requests at once.")
@click.option("--adaptive", is_flag=True, help="Let the draft length adapt, as it does in serving.")
@click.option("--min-accept-length", type=float, help="Exit with 1 below this acceptance length.")
@click.option("--min-score", type=click.FloatRange(0, 1), help="Exit with 1 below this accuracy.")
@click.option("--plot", type=OUTPUT_FILE, help="Draw acceptance by position, as PNG, SVG or PDF.")
@json_option
def command(args: ServerArgs | None, json_path: Path | None, **values: Any) -> None:
    """Measure the acceptance length and speed-up of speculation."""
    import asyncio

    from samewise.evals.acceptance import plot

    flags = SimpleNamespace(**values)
    if (args is None) == (flags.url is None):
        raise click.UsageError("Give either --model-path or --url.")
    if flags.plot and flags.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.UsageError("--plot takes a name that ends in .png, .svg or .pdf.")
    if flags.plot and not find_spec("matplotlib"):
        raise click.UsageError("--plot needs the extra: pip install 'samewise[plot]'")
    report = asyncio.run(_measure(args, flags))
    _print(report)
    save_json(report, json_path)
    if flags.plot:
        plot(report, flags.plot)
    missed = [
        f"{name} {report[key]:.3f} is below {least}"
        for name, key, least in (
            ("the acceptance length", "accept_length", flags.min_accept_length),
            ("the accuracy", "score", flags.min_score),
        )
        if least is not None and report[key] < least
    ]
    if missed:
        raise click.ClickException(", and ".join(missed))


async def _measure(args: ServerArgs | None, flags: SimpleNamespace) -> dict[str, Any]:
    from samewise.evals import acceptance

    prompts = read_prompts(flags.prompts, flags.num_prompts)
    if flags.min_score is not None and acceptance.score(prompts, [""] * len(prompts)) is None:
        raise click.UsageError(f"--min-score needs numeric answers, and {flags.prompts} has none.")
    sampling = {
        "max_new_tokens": flags.max_tokens,
        "temperature": flags.temperature,
        "sampling_seed": flags.seed,
    }
    async with (
        acceptance.local_target(args, flags.chat_template_kwargs)
        if args
        else acceptance.remote_target(flags.url, flags.api_key, flags.chat_template_kwargs)
    ) as target:
        return await acceptance.measure_acceptance(
            target, prompts, sampling, flags.adaptive, flags.concurrency
        )


def _print(report: dict[str, Any]) -> None:
    low, high = report["accept_length_interval"]
    speeds = f"{report['tokens_per_second']:.1f} against {report['tokens_per_second_off']:.1f}"
    differ = report["outputs_differ"]
    rows = [
        ("drafter", f"{report['algorithm']}, draft tokens {report['draft_tokens']}"),
        ("prompts", f"{report['prompts']} ({report['output_tokens']} output tokens)"),
        ("acceptance length", f"{report['accept_length']:.2f} (95%: {low:.2f} to {high:.2f})"),
        ("proposals accepted", f"{report['accept_rate']:.1%}"),
        ("accepted by position", " ".join(f"{s:.0%}" for s in report["accepted_by_position"])),
        ("speed-up", f"{report['speedup']:.2f} ({speeds} tokens/s)"),
        ("outputs", f"{differ} differ from speculation off" if differ else "identical"),
    ]
    if report["score"] is not None:
        rows.append(("accuracy", f"{report['score']:.1%}"))
    print_table(("measure", "value"), rows)
