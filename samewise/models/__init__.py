"""Models: `families` describes each one in terms of `layers`, and the loader fills in weights."""

from samewise.models.build import list_modules, load_model

__all__ = ["list_modules", "load_model"]
