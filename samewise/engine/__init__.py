"""The front process: everything between a caller and the scheduler."""

from samewise.engine.api import Engine
from samewise.engine.frontend import Frontend, open_frontend

__all__ = ["Engine", "Frontend", "open_frontend"]
