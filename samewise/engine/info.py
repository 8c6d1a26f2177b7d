"""What a running engine says about itself, in SGLang's shape."""

from importlib.metadata import version
from typing import Any

import msgspec

from samewise.engine.frontend import Frontend


async def server_info(frontend: Frontend) -> dict[str, Any]:
    stats = await frontend.stats()
    state = msgspec.to_builtins(stats)
    if stats.verify_steps:
        state["avg_spec_accept_length"] = stats.verified_tokens / stats.verify_steps
    return frontend.context.shown_args() | {
        "version": version("samewise"),
        "system_fingerprint": frontend.fingerprint,
        "scheduler_pid": frontend.scheduler_pid,
        "internal_states": [state],
    }


def model_info(frontend: Frontend) -> dict[str, Any]:
    context, intake = frontend.context, frontend.intake
    return {
        "model_path": context.args.model_path,
        "tokenizer_path": context.args.tokenizer_path,
        "served_model_name": context.args.served_model_name,
        "architectures": [context.model.architecture],
        "is_generation": True,
        "has_image_understanding": False,
        "vocab_size": intake.vocab_size,
        "max_model_len": intake.room,
        "eos_token_ids": sorted(intake.eos_ids),
        "default_sampling_params": intake.defaults,
    }
