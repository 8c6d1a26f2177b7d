"""`samewise eval quality`: what a low-precision scheme does to a model's predictions."""

from dataclasses import asdict
from pathlib import Path

import click

from samewise.args import ServerArgs
from samewise.cli.options import INPUT_FILE, server_options
from samewise.cli.output import json_option, print_table, save_json

_UNUSED = (
    "Serving",
    "Prompts and answers",
    "Memory and scheduling",
    "Hybrid models",
    "Speculative decoding",
    "Tensor parallelism",
    "skip_tokenizer_init",
)


@click.command()
@click.option("--text", "text_path", required=True, type=INPUT_FILE, help="A UTF-8 file to score.")
@click.option("--chunk-tokens", default=512, show_default=True, type=click.IntRange(min=8))
@click.option("--max-chunks", type=click.IntRange(min=1), help="Score only this many chunks.")
@click.option(
    "--baseline-model",
    help="The model to compare with. [default: --model-path, with no low-precision flag]",
)
@json_option
@server_options(without=_UNUSED)
def command(
    args: ServerArgs,
    text_path: Path,
    chunk_tokens: int,
    max_chunks: int | None,
    baseline_model: str | None,
    json_path: Path | None,
) -> None:
    """KL divergence, top-1 agreement and perplexity against the unquantized model."""
    try:
        text = text_path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise click.BadParameter(
            f"{text_path} is not UTF-8: {error}", param_hint="--text"
        ) from None

    from samewise.evals.quality import measure_quality

    report = measure_quality(args, text, chunk_tokens, max_chunks, baseline_model)
    print_table(
        ("measure", "value"),
        [
            ("tokens scored", report.tokens),
            ("mean KL", f"{report.mean_kl:.5f} ± {report.mean_kl_error:.5f}"),
            ("99th percentile KL", f"{report.p99_kl:.5f}"),
            ("top-1 agreement", f"{report.top1_agreement:.2%}"),
            ("perplexity", f"{report.perplexity:.4f}"),
            ("baseline perplexity", f"{report.baseline_perplexity:.4f}"),
        ],
    )
    save_json(asdict(report), json_path)
