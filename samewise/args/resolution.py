"""From what the user typed to the Context: read the checkpoint, then run the rules."""

from dataclasses import replace

from samewise.args import checkpoint, traits
from samewise.args.context import Context
from samewise.args.model_rules import MODEL_RULES
from samewise.args.passes import PASSES
from samewise.args.rules import View, apply_rules
from samewise.args.server_args import ServerArgs
from samewise.contracts.errors import ConfigError
from samewise.contracts.platform import GIB, Platform, detect_platform
from samewise.contracts.published import read_published
from samewise.contracts.schemes import find_scheme, parse_rules

_BITS = {"bfloat16": 16, "float16": 16, "float32": 32}


def resolve(args: ServerArgs, platform: Platform | None = None, weights: bool = True) -> Context:
    """Fill in every open argument. `weights` also downloads those, once the rest is valid."""
    on_cpu = (args.device or args.attention_backend) == "cpu"
    platform = platform or detect_platform(with_gpu=not on_cpu)
    if on_cpu:
        platform = platform.without_gpu()
    model = checkpoint.read_model(args.model_path, args.revision, args.json_model_override_args)
    draft_path = args.speculative_draft_model_path if args.speculative_algorithm != "NONE" else None
    draft = checkpoint.read_draft(draft_path, model) if draft_path else None
    tokenizer, template = model.folder, ""
    if not args.skip_tokenizer_init:
        location = args.tokenizer_path or args.model_path
        revision = args.revision if location == args.model_path else None
        tokenizer = checkpoint.fetch_tokenizer(location, revision, args.trust_remote_code)
        template = checkpoint.read_chat_template(tokenizer, args.chat_template)

    view = View(args, platform, model, draft, template)
    resolved, sources = apply_rules(view, [*MODEL_RULES.rules, *PASSES.rules])

    if weights and args.load_format != "dummy":
        stored = checkpoint.fetch_weights("--model-path", args.model_path, model)
        _check_memory(replace(view, args=resolved), stored)
        if draft_path and draft:
            checkpoint.fetch_weights("--speculative-draft-model-path", draft_path, draft)
    return Context(
        args=_in_plain_terms(resolved, tokenizer),
        sources=sources,
        platform=platform,
        model=model,
        draft=draft,
    )


def _check_memory(view: View, stored_bytes: int) -> None:
    """Refuse weights that cannot fit, before loading them gets the process killed."""
    args, platform = view.args, view.platform
    needed = stored_bytes
    if read_published(view.model.raw) is None:
        schemes = [find_scheme(args.quantization or "none")]
        if args.quantization_rules:
            schemes += [scheme for _, scheme in parse_rules(args.quantization_rules)]
        bits = min(scheme.bits if scheme else _BITS[args.dtype] for scheme in schemes)
        needed = stored_bytes * bits // _BITS.get(traits.stored_dtype(view.model), 32)
    on_gpu = args.device == "cuda"
    needed //= args.tp_size if on_gpu else args.nnodes
    memory = platform.gpu_memory if on_gpu else platform.memory
    if needed > memory * args.mem_fraction_static:
        raise ConfigError(
            f"The weights need {needed / GIB:.2f} GiB, more than --mem-fraction-static"
            f" {args.mem_fraction_static} of the {memory / GIB:.2f} GiB that this"
            f" {'GPU' if on_gpu else 'machine'} has. Use --quantization, a smaller model, a larger"
            " fraction, or more devices (--tp-size, --nnodes)"
        )


def _in_plain_terms(args: ServerArgs, tokenizer_folder: str) -> ServerArgs:
    """Spell out what the user's shorthands stand for, so that no component has to."""
    chunk = args.chunked_prefill_size
    return replace(
        args,
        tokenizer_path=tokenizer_folder,
        chunked_prefill_size=args.context_length if chunk == -1 else chunk,
        quantization=None if args.quantization == "none" else args.quantization,
        tool_call_parser=None if args.tool_call_parser == "none" else args.tool_call_parser,
        reasoning_parser=None if args.reasoning_parser == "none" else args.reasoning_parser,
    )
