"""Finds a checkpoint's files, fetching only what is needed, and reads its configuration."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from samewise.args.context import ModelConfig
from samewise.contracts.architectures import ARCHITECTURES
from samewise.contracts.dflash import read_draft_config
from samewise.contracts.errors import ConfigError

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_CONFIG_FILES = ["config.json", "generation_config.json", _INDEX, "mask_embedding.pt"]
_TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
# Without tokenizer.json, transformers builds the tokenizer from these.
_VOCABULARY_FILES = ["vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model"]


def read_model(
    location: str, revision: str | None = None, overrides: dict[str, Any] | None = None
) -> ModelConfig:
    folder, raw = _read_config("--model-path", location, revision)
    raw = _merged(raw, overrides or {})
    architecture = _architecture(raw)
    if architecture not in ARCHITECTURES:
        raise ConfigError(
            f"{location} has the architecture {architecture or '(none)'}, which samewise does not"
            f" serve. Choose a model of one of these: {', '.join(sorted(ARCHITECTURES))}"
        )
    generation = folder / "generation_config.json"
    return ModelConfig(
        folder=str(folder),
        architecture=architecture,
        config=_with_defaults(raw, location),
        raw=raw,
        generation=read_json(generation) if generation.is_file() else {},
    )


def read_draft(location: str, target: ModelConfig) -> ModelConfig:
    """Not through transformers, whose classes drop some of a draft's settings."""
    folder, raw = _read_config("--speculative-draft-model-path", location, None)
    draft = read_draft_config(raw, target.config)
    config = {**draft.network, "block_size": draft.block_size}
    return ModelConfig(folder=str(folder), architecture=_architecture(raw), config=config, raw=raw)


def fetch_tokenizer(location: str, revision: str | None, with_code: bool) -> str:
    def has_settings(folder: Path) -> bool:
        return _holds(folder, "tokenizer_config.json")

    patterns = _TOKENIZER_FILES + (["*.py", "*.model", "*.tiktoken"] if with_code else [])
    folder = _fetch("--tokenizer-path", location, revision, patterns, has_settings)
    if not _holds(folder, "tokenizer.json"):
        _fetch("--tokenizer-path", location, revision, _VOCABULARY_FILES, _has_vocabulary)
    return str(folder)


def read_chat_template(tokenizer_folder: str, replacement: str | None) -> str:
    """The text of every chat template, in which rules look for markers."""
    if replacement is not None:
        try:
            return Path(replacement).read_text(encoding="utf-8")
        except (OSError, ValueError) as error:
            raise ConfigError(f"--chat-template must be a Jinja file: {error}") from None
    folder = Path(tokenizer_folder)
    files = [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]
    if files:
        return "\n".join(file.read_text(encoding="utf-8") for file in files)
    configs = [*folder.glob("tokenizer_config.json"), *folder.glob("chat_template.json")]
    return "\n".join(str(read_json(file).get("chat_template", "")) for file in configs)


def fetch_weights(flag: str, location: str, model: ModelConfig) -> int:
    """Fetch only the files that the index lists, and return their size in bytes."""
    folder = Path(model.folder)
    names = [_WEIGHTS]
    if _holds(folder, _INDEX):
        names = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    # A snapshot's folder is named after its commit, so the weights match the config.
    _fetch(flag, location, folder.name, names, lambda folder: _holds(folder, *names))
    if not any(folder.glob("*.safetensors")):
        raise ConfigError(
            f"{location} has no safetensors files, and samewise loads no other format. Convert"
            " the weights, or pass --load-format dummy for random ones"
        )
    return sum((folder / name).stat().st_size for name in names if _holds(folder, name))


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes(), object_hook=_special_float)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{file} must hold a JSON object")
    return value


def _special_float(entry: dict[str, Any]) -> Any:
    """transformers saves infinity as {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def _read_config(flag: str, location: str, revision: str | None) -> tuple[Path, dict[str, Any]]:
    folder = _fetch(flag, location, revision, _CONFIG_FILES, _has_model)
    if not _holds(folder, "config.json"):
        raise ConfigError(
            f"{flag} {location} has no config.json. Give a checkpoint in transformers' format"
        )
    return folder, read_json(folder / "config.json")


def _architecture(raw: dict[str, Any]) -> str:
    match raw.get("architectures"):
        case [str(name), *_]:
            return name
    return ""


def _merged(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Overrides replace whole entries, except that `text_config` is entered."""
    merged = raw | overrides
    if all(isinstance(part.get("text_config"), dict) for part in (raw, overrides)):
        merged["text_config"] = raw["text_config"] | overrides["text_config"]
    return merged


def _with_defaults(raw: dict[str, Any], location: str) -> dict[str, Any]:
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(**copy.deepcopy(raw)).get_text_config().to_dict()
    except Exception as error:  # each config class validates in its own way
        reason = " ".join(str(error).split())[:400]
        raise ConfigError(f"the config.json of {location} is not valid: {reason}") from None


def _holds(folder: Path, *names: str) -> bool:
    return all((folder / name).is_file() for name in names)


def _has_model(folder: Path) -> bool:
    """config.json alone proves nothing: loading a tokenizer leaves it in the hub's cache."""
    return any(_holds(folder, "config.json", name) for name in (_WEIGHTS, _INDEX))


def _has_vocabulary(folder: Path) -> bool:
    return _holds(folder, "vocab.json", "merges.txt") or _holds(folder, "tokenizer.model")


def _fetch(
    flag: str,
    location: str,
    revision: str | None,
    patterns: list[str],
    is_complete: Callable[[Path], bool],
) -> Path:
    """The folder of `location`. The hub is asked only if the cached one is not complete."""
    path = Path(location).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists() or location.startswith(("/", ".", "~")):
        raise ConfigError(f"{flag} {location} is not a folder. Give a folder or a hub name")

    from huggingface_hub import errors, snapshot_download

    def snapshot(offline: bool) -> Path:
        return Path(
            snapshot_download(
                location, revision=revision, allow_patterns=patterns, local_files_only=offline
            )
        )

    try:
        with suppress(errors.LocalEntryNotFoundError):
            if is_complete(folder := snapshot(offline=True)):
                return folder
        return snapshot(offline=False)
    except errors.GatedRepoError:
        remedy = "it is gated. Ask for access on its hub page, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        remedy = f"it has no revision {revision}. Check --revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        remedy = "there is no such folder or hub model. Check the name, or run `hf auth login`"
    except OSError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        remedy = f"it is no folder, and the download failed ({cause}). Check the name and network"
    raise ConfigError(f"cannot get {flag} {location}: {remedy}")
