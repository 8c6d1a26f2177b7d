from pathlib import Path

import click

from samewise.args import ServerArgs
from samewise.cli.options import INPUT_FILE, server_options
from samewise.contracts.prompts import read_prompts

_UNUSED = (
    "Serving",
    "Speculative decoding",
    "Tensor parallelism",
    "skip_tokenizer_init",
    "served_model_name",
    "tool_call_parser",
    "reasoning_parser",
)


@click.command()
@click.option(
    "--prompts",
    type=INPUT_FILE,
    required=True,
    help="A JSONL file of prompts like those that the model will serve.",
)
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="The draft's folder. The same command resumes a run that was stopped.",
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, 10**6, min_open=True),
    default=60,
    show_default=True,
    help="The time for generating and training together, summed over resumed runs.",
)
@click.option("--layers", type=click.IntRange(1, 32), help="[default: 2 on a CPU, 5 on a GPU]")
@click.option(
    "--block-size",
    type=click.IntRange(2, 64),
    help="The last token and its proposals. [default: 6 on a CPU, 16 on a GPU]",
)
@click.option(
    "--max-new-tokens",
    type=click.IntRange(2),
    help="The length of a response. [default: 256 on a CPU, 1024 on a GPU]",
)
@server_options(without=_UNUSED)
def command(args: ServerArgs, prompts: Path, output: Path, minutes: float, **recipe: int) -> None:
    """Train a DFlash draft for a model, on the model's own responses."""
    from samewise.training.job import train_draft

    acceptance = train_draft(args, read_prompts(prompts), output, minutes, **recipe)
    click.echo(
        f"The draft accepts {acceptance:.2f} tokens a step on its training text.\n"
        f"Use it with --speculative-draft-model-path {output}"
    )
