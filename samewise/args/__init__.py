"""Arguments are typed (ServerArgs), resolved by rules (resolve), then published (Context)."""

from samewise.args.context import Context, ModelConfig, current, publish
from samewise.args.resolution import resolve
from samewise.args.server_args import ServerArgs

__all__ = ["Context", "ModelConfig", "ServerArgs", "current", "publish", "resolve"]
