"""A published DFlash checkpoint, loaded beside its target."""

from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from samewise.args import Context
from samewise.contracts.dflash import DraftConfig, read_draft_config
from samewise.contracts.errors import ConfigError
from samewise.models.base import Model, Step
from samewise.models.loader import Loader
from samewise.models.scope import Scope
from samewise.models.tensors import Checkpoint, RandomTensors, Tensors
from samewise.ops.base import Ops
from samewise.ops.weights import Weight
from samewise.speculative.dflash import DraftNetwork

_RENAMES = {
    r"^model\.": "",
    r"^encoder\.fc\.": "fc.",
    r"^encoder\.output_norm_enc\.": "hidden_norm.",
}
_DOMINO_TENSORS = ("prefix_gru.", "embed_proj.")
_OWN_MASK_TOKEN = 1 << 30  # outside the target's table, which embeds it as zeros


class Draft:
    """Its caches follow the target's in a step's storage."""

    def __init__(self, context: Context, ops: Ops, target: Model) -> None:
        assert context.draft is not None
        self._ops, self._target = ops, target
        self.config = read_draft_config(context.draft.raw, context.model.config)
        folder = Path(context.draft.folder)
        loader = Loader(_open_tensors(context, folder, ops.settings.device), ops)
        self._network = DraftNetwork(Scope(loader, self.config.network), self.config)
        loader.load()
        self.caches = self._network.caches

        self._mask_table = None
        if (own_mask := folder / "mask_embedding.pt").exists():
            self._mask_table = ops.pack(Weight(_read_mask_row(own_mask, target.hidden_size)))
            self.mask_token = _OWN_MASK_TOKEN
        else:
            self.mask_token = _mask_token(self.config, context)

    def write_context(self, step: Step, taps: list[Tensor]) -> None:
        self._network.write_context(self._own(step), taps)

    def forward(self, step: Step) -> Tensor:
        ops, tokens = self._ops, step.batch.tokens
        embedded = self._target.embed(tokens)
        if self._mask_table is not None:
            embedded = ops.add(embedded, ops.embed(tokens, self._mask_table, first=self.mask_token))
        return self._network.forward(self._own(step), embedded)

    def _own(self, step: Step) -> Step:
        return Step(step.batch, step.storage[len(self._target.caches) :])


def _open_tensors(context: Context, folder: Path, device: torch.device) -> Tensors:
    if context.args.load_format == "dummy":
        return RandomTensors(context.args.random_seed or 0, device)
    tensors = Checkpoint(folder, _RENAMES)
    if any(map(tensors.has_prefix, _DOMINO_TENSORS)):
        raise ConfigError("The draft is a Domino variant, which samewise does not implement.")
    return tensors


def _read_mask_row(path: Path, size: int) -> Tensor:
    try:
        return torch.load(path, "cpu", weights_only=True)["embedding"].reshape(1, size)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ConfigError(
            f'{path} does not hold an "embedding" of {size} numbers. Download it again.'
        ) from error


def _mask_token(config: DraftConfig, context: Context) -> int:
    if isinstance(config.mask_token, int):
        return config.mask_token
    path = Path(context.args.tokenizer_path or context.model.folder) / "tokenizer.json"
    token = Tokenizer.from_file(str(path)).token_to_id(config.mask_token) if path.exists() else None
    if token is None or token >= context.model.config["vocab_size"]:
        raise ConfigError(
            f"The draft's config has no mask_token_id, and the target has no token "
            f"{config.mask_token}. Add mask_token_id to the draft's dflash_config."
        )
    return token
