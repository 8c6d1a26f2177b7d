"""The general passes. They run after the model rules, from top to bottom."""

from samewise.args import parsers, traits
from samewise.args.rules import Declarations, Required, RuleSet, View
from samewise.args.server_args import FIELDS
from samewise.contracts.capabilities import BACKENDS, Needs
from samewise.contracts.errors import ConfigError
from samewise.contracts.published import read_published
from samewise.contracts.schemes import find_scheme, parse_rules

PASSES = RuleSet()


@PASSES.default("served_model_name")
def model_path(view: View) -> str:
    return view.args.model_path


@PASSES.default("tokenizer_path")
def tokenizer_of_model(view: View) -> str:
    return view.model.folder


@PASSES.rule()
def trained_context(view: View) -> Declarations:
    limit, asked = traits.trained_context(view.model), view.args.context_length
    if asked is not None and asked > limit:
        raise ConfigError(
            f"--context-length {asked} is past the model's {limit} tokens. Lower it, or extend the"
            " model with --json-model-override-args (max_position_embeddings, rope_parameters)"
        )
    return {"context_length": limit}


@PASSES.default("tool_call_parser")
def tool_markers_in_template(view: View) -> str:
    return parsers.recognize(view.chat_template, parsers.TOOL_CALL_MARKERS)


@PASSES.default("reasoning_parser")
def reasoning_markers_in_template(view: View) -> str:
    return parsers.recognize(view.chat_template, parsers.REASONING_MARKERS)


# Device and precision


@PASSES.rule()
def detected_device(view: View) -> Declarations:
    reason = "torch can use no GPU here (check the driver, and that torch is a CUDA build)"
    return {"device": Required(view.platform.device, reason)}


@PASSES.default("dtype")
def checkpoint_dtype(view: View) -> str:
    stored = traits.stored_dtype(view.model)
    if view.platform.device == "cpu":
        return "float32" if stored == "float32" else "bfloat16"
    return "bfloat16" if view.platform.has_bfloat16 and stored != "float16" else "float16"


@PASSES.rule(when=lambda view: view.args.dtype == "bfloat16" and not view.platform.has_bfloat16)
def bfloat16_needs_sm80(view: View) -> None:
    raise ConfigError(
        f"--dtype bfloat16 needs SM 80 or newer, and the GPU is SM {view.platform.sm}."
        " Leave it out, or pass float16 or float32"
    )


@PASSES.rule(when=lambda view: view.args.kv_cache_dtype != "fp8_e4m3")
def same_as_dtype(view: View) -> Declarations:
    reason = f"the cache holds fp8_e4m3 or the model's own --dtype, {view.args.dtype}"
    return {"kv_cache_dtype": Required(view.args.dtype, reason)}


@PASSES.rule()
def published_quantization(view: View) -> Declarations | None:
    asked, published = view.args.quantization, read_published(view.model.raw)
    if published is None or (asked and published.is_called(asked)):
        return None
    reason = f"the checkpoint is quantized already, as {published.scheme.name}"
    return {"quantization": Required(published.scheme.name, reason)}


@PASSES.rule()
def schemes_exist(view: View) -> None:
    """Each call raises for a name that it does not know."""
    if view.args.quantization and read_published(view.model.raw) is None:
        find_scheme(view.args.quantization)
    if view.args.quantization_rules:
        parse_rules(view.args.quantization_rules)


# Tensor parallelism


@PASSES.rule()
def ranks_divide_model(view: View) -> None:
    sizes = traits.tensor_parallel_sizes(view.model)
    if view.draft:
        sizes = [size for size in sizes if size in traits.tensor_parallel_sizes(view.draft)]
    if view.args.tp_size not in sizes:
        models = "this model and its draft" if view.draft else "this model"
        raise ConfigError(
            f"--tp-size {view.args.tp_size} does not divide the heads of {models}."
            f" These sizes do: {', '.join(map(str, sizes))}"
        )


@PASSES.rule()
def ranks_fit_machines(view: View) -> None:
    args, gpus = view.args, view.platform.gpus
    if args.tp_size % args.nnodes:
        raise ConfigError(f"--tp-size {args.tp_size} must be a multiple of --nnodes {args.nnodes}")
    if args.node_rank >= args.nnodes:
        raise ConfigError(f"--node-rank {args.node_rank} must be below --nnodes {args.nnodes}")
    if args.nnodes > 1 or args.dist_init_addr:
        host, _, port = (args.dist_init_addr or "").rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise ConfigError("--dist-init-addr must give HOST:PORT of the first of the --nnodes")
    if args.device == "cuda" and args.tp_size // args.nnodes > gpus:
        raise ConfigError(
            f"--tp-size {args.tp_size} needs {args.tp_size // args.nnodes} GPUs on this machine,"
            f" which has {gpus}. Lower it, or add machines with --nnodes"
        )


@PASSES.default("threads")
def usable_cores(view: View) -> int:
    return view.platform.cores


# Back end and determinism


@PASSES.default("page_size")
def default_page(view: View) -> int:
    return 16


@PASSES.rule()
def capable_backend(view: View) -> Declarations:
    args, models = view.args, [model for model in (view.model, view.draft) if model]
    needs = Needs(
        dtype=args.dtype,
        page_size=args.page_size,
        head_sizes=frozenset().union(*map(traits.head_sizes, models)),
        features=frozenset().union(
            *map(traits.features, models), ["non-causal blocks"] if view.draft else []
        ),
    )
    if args.attention_backend:
        candidates = [args.attention_backend]
    elif args.device == "cpu":
        candidates = ["cpu"]
    elif args.enable_deterministic_inference is False:
        candidates = ["flashinfer", "triton"]
    else:
        candidates = ["triton"]
    for name in candidates:
        if (objection := BACKENDS[name].objection(needs, view.platform)) is None:
            return {"attention_backend": name}
    able = [b.name for b in BACKENDS.values() if b.objection(needs, view.platform) is None]
    raise ConfigError(
        f"--attention-backend {name} cannot be used: {objection}."
        f" Back ends that can: {', '.join(able)}"
    )


@PASSES.rule(when=lambda view: not BACKENDS[view.args.attention_backend].invariant)
def backend_not_invariant(view: View) -> Declarations:
    reason = f"--attention-backend {view.args.attention_backend} is not batch-invariant"
    return {"enable_deterministic_inference": Required(False, reason)}


@PASSES.default("enable_deterministic_inference")
def deterministic_by_default(view: View) -> bool:
    return True


# Scheduling


@PASSES.rule()
def device_budgets(view: View) -> Declarations:
    on_gpu = view.args.device == "cuda"
    return {
        "mem_fraction_static": 0.88 if on_gpu else 0.8,
        "max_running_requests": 256,
        "chunked_prefill_size": 4096 if on_gpu else 512,
        # The CPU has no idle device to keep busy while the scheduler plans.
        "disable_overlap_schedule": not on_gpu,
    }


@PASSES.rule(when=lambda view: view.args.chunked_prefill_size == 0)
def steps_hold_tokens(view: View) -> None:
    raise ConfigError("--chunked-prefill-size must be positive, or -1 for the context length")


@PASSES.default("mamba_radix_cache_strategy")
def room_for_snapshots(view: View) -> str:
    """With one slot, the running request holds it, and no snapshot could be kept."""
    useless = view.args.disable_radix_cache or view.args.max_mamba_cache_size == 1
    return "no_buffer" if useless else "extra_buffer"


# Speculation


@PASSES.rule(when=lambda view: view.args.speculative_algorithm != "NONE")
def available_drafter(view: View) -> Declarations:
    if view.draft:
        reason = "--speculative-draft-model-path gives a DFlash draft"
        return {"speculative_algorithm": Required("DFLASH", reason)}
    if view.args.speculative_algorithm == "DFLASH":
        raise ConfigError("--speculative-algorithm DFLASH needs --speculative-draft-model-path")
    # Without determinism a draft would change the bits, so it is not used unasked.
    deterministic = view.args.enable_deterministic_inference
    return {"speculative_algorithm": "NGRAM" if deterministic else "NONE"}


@PASSES.default("speculative_num_draft_tokens")
def draft_block_size(view: View) -> int:
    if view.args.speculative_algorithm == "NONE":
        return 1
    most = int(FIELDS["speculative_num_draft_tokens"].option.maximum)
    return min(view.draft.config["block_size"], most) if view.draft else 16
