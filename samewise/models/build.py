"""From a resolved context to a model that is ready to run."""

import re
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch

from samewise.args import Context, ModelConfig
from samewise.contracts.architectures import ARCHITECTURES
from samewise.contracts.errors import ConfigError
from samewise.models.base import Model
from samewise.models.loader import Loader
from samewise.models.modules import TEXT_PREFIXES, Module
from samewise.models.precision import Precision
from samewise.models.scope import Scope
from samewise.models.tensors import Checkpoint, RandomTensors, Tensors
from samewise.ops import create_ops
from samewise.ops.base import Ops, OpsSettings

# A multimodal checkpoint keeps its text model one level down.
TEXT_MODEL_RENAMES = {
    **{f"^{re.escape(prefix)}": "model." for prefix in TEXT_PREFIXES},
    r"^language_model\.lm_head\.": "lm_head.",
}
UNUSED_TENSORS = (
    r"(model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\.",
    r"mtp\.",  # layers that predict further tokens
    r".*\.rotary_emb\.inv_freq$",
)


def load_model(context: Context, ops: Ops) -> Model:
    """This rank's share of the model."""
    loader = Loader(_open_tensors(context, ops.settings), ops)
    model = _declare(context.model, loader)
    loader.load(Precision(context, loader.modules))
    return model


def list_modules(model: ModelConfig) -> list[Module]:
    return outline(model).modules


def outline(model: ModelConfig) -> Loader:
    """The model's matrices and caches, from its config alone."""
    host = torch.device("cpu")
    ops = create_ops("reference", OpsSettings(host, torch.float32, torch.float32))
    loader = Loader(RandomTensors(0, host), ops)
    _declare(model, loader)
    return loader


def _open_tensors(context: Context, settings: OpsSettings) -> Tensors:
    if context.args.load_format == "dummy":
        return RandomTensors(context.args.random_seed or 0, settings.device)
    renames = TEXT_MODEL_RENAMES | getattr(_family(context.model), "RENAMES", {})
    return Checkpoint(Path(context.model.folder), renames, UNUSED_TENSORS)


def _family(model: ModelConfig) -> ModuleType:
    return import_module(f"samewise.models.families.{ARCHITECTURES[model.architecture]}")


def _declare(model: ModelConfig, loader: Loader) -> Model:
    # In a multimodal checkpoint it is the outer config that decides on tying.
    tied = model.raw.get("tie_word_embeddings", model.config["tie_word_embeddings"])
    try:
        return _family(model).build(Scope(loader, model.config).using(tie_word_embeddings=tied))
    except KeyError as error:
        raise ConfigError(
            f"{model.architecture} needs {error}, which the model's config lacks. Check that "
            f"config.json's architectures and its model_type ({model.raw['model_type']}) agree."
        ) from error
