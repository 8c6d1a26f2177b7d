"""Models: `families` describes each one in terms of `layers`, and the loader fills in weights."""

from samewise.models.build import check_ranks, list_modules, load_model

__all__ = ["check_ranks", "list_modules", "load_model"]
