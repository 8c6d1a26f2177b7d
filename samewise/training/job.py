"""A whole training run within a time budget: generate, train, publish, and resume after a stop."""

import hashlib
import json
import logging
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from samewise.args import Context, ServerArgs, resolve
from samewise.contracts.dflash import read_draft_config
from samewise.contracts.errors import ConfigError
from samewise.contracts.prompts import Prompt
from samewise.engine.fingerprint import sample_weights
from samewise.engine.tokenizer import Tokenizer
from samewise.training.features import Target
from samewise.training.responses import Response, generate_responses
from samewise.training.student import design
from samewise.training.trainer import Trainer

logger = logging.getLogger(__name__)

_GENERATING_SHARE = 0.35  # of the budget, after which no further response is started
_SECONDS_BETWEEN_SAVES = 60


@dataclass(frozen=True)
class Recipe:
    layers: int
    block_size: int
    max_new_tokens: int

    @classmethod
    def for_device(cls, device: str, **chosen: int | None) -> "Recipe":
        default = cls(2, 6, 256) if device == "cpu" else cls(5, 16, 1024)
        return replace(default, **{name: value for name, value in chosen.items() if value})


def train_draft(
    args: ServerArgs, prompts: list[Prompt], folder: Path, minutes: float, **recipe: int | None
) -> float:
    """Leave a draft in `folder`, and return its acceptance length on the training text."""
    context = resolve(args)
    if context.args.tp_size > 1:
        raise ConfigError("train-draft runs on one device. Leave out --tp-size.")
    chosen = Recipe.for_device(context.args.device, **recipe)
    try:
        work = _claim(folder, context, prompts, chosen)
    except OSError as error:
        raise ConfigError(f"cannot use --output {folder}: {error.strerror}") from None
    seconds = 60 * minutes
    responses = generate_responses(
        args,
        Tokenizer(context.args),
        prompts,
        chosen.max_new_tokens,
        _GENERATING_SHARE * seconds,
        work / "responses.jsonl",
    )
    usable = [response for response in responses if len(response.output) > 1]
    if not usable:
        raise ConfigError(
            "The model gave no response to learn from. Check that the prompts fit its context, "
            "and that --minutes leaves time to answer them."
        )
    if unused := len(responses) - len(usable):
        logger.warning("%d prompts are left out, as too long or as answered in one token", unused)
    return _train(context, chosen, usable, folder, seconds - responses[-1].seconds)


def _claim(folder: Path, context: Context, prompts: list[Prompt], recipe: Recipe) -> Path:
    """The run's own subfolder. What is there already must be the same run."""
    work = folder / "training"
    run = asdict(recipe) | {
        "model": _digest(context.model.raw),
        "weights": hashlib.sha256(b"".join(sample_weights(context))).hexdigest(),
        "prompts": _digest([prompt.messages() for prompt in prompts]),
        "chat_template": context.args.chat_template,
    }
    if (record := work / "run.json").exists():
        earlier = json.loads(record.read_bytes())
        if changed := [name for name in run if earlier.get(name, run[name]) != run[name]]:
            raise ConfigError(
                f"{folder} holds a run with other {', '.join(changed)}. "
                "Repeat that run's command to resume it, or choose another --output."
            )
    elif folder.exists() and (not folder.is_dir() or set(folder.iterdir()) - {work}):
        raise ConfigError(f"{folder} is in use. Choose a new or empty folder as --output.")
    else:
        work.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(run), "utf-8")
    return work


def _train(
    context: Context, recipe: Recipe, responses: list[Response], folder: Path, seconds: float
) -> float:
    began, path = time.monotonic(), folder / "training" / "state.pt"
    saved = torch.load(path, "cpu", weights_only=True) if path.exists() else None
    if saved and saved["seconds"] >= seconds:
        return saved["acceptance"]
    if seconds <= 0:
        raise ConfigError(
            "Generating responses left no time to train. They are kept, so run the command "
            "again with more --minutes."
        )

    longest = max(len(response.tokens) for response in responses)
    raw = design(context.model.config, recipe.layers, recipe.block_size, window=longest)
    config = read_draft_config(raw, context.model.config)
    trainer = Trainer(config, Target(context, config.taps, longest), responses, _compute(context))
    acceptance = 1.0
    if saved:
        trainer.restore(saved)
        began, acceptance = began - saved["seconds"], saved["acceptance"]

    spent = last_save = time.monotonic() - began
    columns = "{l_bar}{bar}| {n:.0f}/{total:.0f} s{postfix}"
    with tqdm(desc="Training", total=seconds, bar_format=columns, mininterval=2) as bar:
        while True:
            loss, latest = trainer.step(min(1.0, spent / max(seconds, 1)))
            acceptance += 0.05 * (latest - acceptance)
            spent = time.monotonic() - began
            bar.set_postfix(loss=f"{loss:.2f}", acceptance=f"{acceptance:.2f}", refresh=False)
            bar.update(min(spent, seconds) - bar.n)
            if spent >= seconds or spent - last_save >= _SECONDS_BETWEEN_SAVES:
                trainer.student.publish(folder, raw, trainer.feature_scale)
                partial, last_save = path.with_suffix(".partial"), spent
                torch.save(trainer.state() | {"seconds": spent, "acceptance": acceptance}, partial)
                partial.replace(path)
            if spent >= seconds:
                return acceptance


def _compute(context: Context) -> torch.dtype:
    """bfloat16 where the hardware multiplies it; emulated, it is slower than float32."""
    platform = context.platform
    native = platform.sm >= 80 if platform.sm else "avx512bf16" in platform.cpu_features
    return torch.bfloat16 if native else torch.float32


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
