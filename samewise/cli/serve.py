import click

from samewise.args import ServerArgs, resolve
from samewise.cli.options import server_options


@click.command()
@server_options
def command(args: ServerArgs) -> None:
    """Serve a model over HTTP, with OpenAI's API."""
    if args.node_rank > 0:
        from samewise.executor.followers import serve_node

        serve_node(resolve(args))
    else:
        from samewise.server.launch import serve

        serve(args)
