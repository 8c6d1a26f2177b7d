from functools import partial
from pathlib import Path

import click

from samewise.args import ServerArgs
from samewise.cli.options import INPUT_FILE, SERVER_ONLY, server_options


@click.command()
@server_options(without=SERVER_ONLY)
@click.argument("source", metavar="IN", type=INPUT_FILE)
@click.argument("target", metavar="OUT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--ray-workers", type=click.IntRange(1), help="Run this many engines on Ray.")
@click.option("--ray-address", help="The Ray cluster to join.  [default: start one here]")
def command(
    args: ServerArgs, source: Path, target: Path, ray_workers: int | None, ray_address: str | None
) -> None:
    """Answer a file of requests in OpenAI's batch format.

    IN and OUT are JSONL, or Parquet if they are named so. The same command resumes a job.
    """
    from samewise.batch.runner import Answerer, answer_locally, run_batch

    answerer: Answerer = answer_locally
    if ray_workers or ray_address:
        from samewise.batch.stage import answer_on_ray

        answerer = partial(answer_on_ray, ray_workers or 1, ray_address)
    click.echo(run_batch(args, source, target, answerer), err=True)
