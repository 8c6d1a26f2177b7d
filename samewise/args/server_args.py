"""Every argument. The flags, the Engine's keywords and docs/arguments.md derive from this class."""

import difflib
from dataclasses import MISSING, dataclass
from typing import Any, Literal

from samewise.args.fields import Field, Section, fields_of
from samewise.args.parsers import (
    REASONING_SYNONYMS,
    TOOL_CALL_SYNONYMS,
    ReasoningParser,
    ToolCallParser,
)
from samewise.contracts.errors import ConfigError

_model = Section("Model", changes_answers=True)
_precision = Section("Precision", changes_answers=True)
_answers = Section("Prompts and answers", changes_answers=True)
_serving = Section("Serving")
_memory = Section("Memory and scheduling")
_execution = Section("Execution")
_hybrid = Section("Hybrid models")
_speculation = Section("Speculative decoding")
_parallel = Section("Tensor parallelism")

_DTYPE_SYNONYMS = {
    "bf16": "bfloat16",
    "half": "float16",
    "fp16": "float16",
    "float": "float32",
    "fp32": "float32",
}


@dataclass(frozen=True, kw_only=True)
class ServerArgs:
    """What the user asked for. A resolvable field is None until `resolve` fills it in a copy."""

    model_path: str = _model.option(MISSING, "A hub name or a folder.", aliases=("model",))
    revision: str | None = _model.option(None, "The branch, tag or commit of a hub model.")
    tokenizer_path: str = _model.resolvable(
        "A hub name or a folder that holds the tokenizer.", "the model's folder"
    )
    skip_tokenizer_init: bool = _model.option(False, "Load no tokenizer: token ids in and out.")
    load_format: Literal["auto", "safetensors", "dummy"] = _model.option(
        "auto", "Weights load from safetensors; `dummy` makes random ones."
    )
    trust_remote_code: bool = _model.option(
        False,
        "Run a checkpoint's tokenizer code if it has no tokenizer.json. Model code never runs.",
    )
    json_model_override_args: dict[str, Any] | None = _model.option(
        None, "A JSON object that replaces entries of the model's config.json."
    )
    context_length: int = _model.resolvable(
        "The most tokens in one request, prompt and output together.", "the model's own", minimum=2
    )

    dtype: Literal["bfloat16", "float16", "float32"] = _precision.resolvable(
        "The type of the weights and of the operands of matrix products.",
        "the checkpoint's, where the device has it",
        synonyms=_DTYPE_SYNONYMS,
    )
    kv_cache_dtype: Literal["bfloat16", "float16", "float32", "fp8_e4m3"] = _precision.resolvable(
        "The type of cached keys and values: that of `--dtype`, or `fp8_e4m3`.",
        "`--dtype`",
        synonyms=_DTYPE_SYNONYMS | {"fp8": "fp8_e4m3"},
    )
    quantization: str | None = _precision.resolvable(
        "Quantize while loading: `int8`, `int4`, `fp8`, `mxfp8` or `mxfp4`.",
        "the checkpoint's own, if it has one",
    )
    quantization_rules: str | None = _precision.option(
        None, "Schemes by module, first match first: `*.experts.*=int4,lm_head=none`."
    )

    served_model_name: str = _answers.resolvable("The model's name in the API.", "`--model-path`")
    chat_template: str | None = _answers.option(
        None, "A Jinja file that replaces the tokenizer's chat template."
    )
    sampling_defaults: Literal["model", "openai"] = _answers.option(
        "model", "Whether generation_config.json fills in the settings that a request leaves out."
    )
    tool_call_parser: ToolCallParser | None = _answers.resolvable(
        "The format of the model's tool calls.",
        "by the chat template",
        synonyms=TOOL_CALL_SYNONYMS,
    )
    reasoning_parser: ReasoningParser | None = _answers.resolvable(
        "The format of the model's reasoning.", "by the chat template", synonyms=REASONING_SYNONYMS
    )
    random_seed: int | None = _answers.option(
        None, "Seeds dummy weights, and the seeds given to requests that bring none."
    )

    host: str = _serving.option("127.0.0.1", "The address to listen on.")
    port: int = _serving.option(30000, "The port to listen on.", maximum=65535)
    api_key: str | None = _serving.option(
        None,
        "A bearer token that every route but health requires.",
        envvar="SAMEWISE_API_KEY",
        secret=True,
    )
    max_queued_requests: int = _serving.option(
        4096, "The most open HTTP requests; more are told to retry.", minimum=1
    )
    log_level: Literal["debug", "info", "warning", "error"] = _serving.option(
        "info", "The least severe messages to log."
    )

    mem_fraction_static: float = _memory.resolvable(
        "The share of the device's memory for weights and caches.",
        "0.88 of a GPU; 0.8 of the host, with at most 0.25 for caches of no given size",
        minimum=0.01,
        maximum=1,
    )
    max_total_tokens: int | None = _memory.option(
        None, "The most tokens that the KV cache holds, if fewer than memory allows.", minimum=1
    )
    max_running_requests: int = _memory.resolvable(
        "The most requests that run at once.", "256", minimum=1
    )
    chunked_prefill_size: int = _memory.resolvable(
        "The most tokens in one step; -1 is the context length.",
        "512 on a CPU, 4096 on a GPU",
        minimum=-1,
    )
    page_size: int = _memory.resolvable("Tokens in a page of the KV cache.", "16", minimum=1)
    disable_radix_cache: bool = _memory.option(False, "Reuse no prefixes between requests.")
    disable_overlap_schedule: bool = _memory.resolvable(
        "Wait for each step before planning the next.", "on for a CPU, off for a GPU"
    )

    device: Literal["cpu", "cuda"] = _execution.resolvable(
        "Where the model runs.", "`cuda` if torch can use a GPU"
    )
    attention_backend: Literal["cpu", "triton", "flashinfer", "reference"] = _execution.resolvable(
        "The kernels, for attention and for every other op.", "by device, model and determinism"
    )
    enable_deterministic_inference: bool = _execution.resolvable(
        "Make each answer depend on its request alone, to the last bit.",
        "on, unless the back end is not invariant",
    )
    threads: int = _execution.resolvable(
        "CPU threads, shared among the ranks on this machine.",
        "the cores left by affinity and quota",
        minimum=1,
    )
    disable_cuda_graph: bool = _execution.option(False, "Launch GPU kernels one by one.")

    mamba_radix_cache_strategy: Literal["extra_buffer", "no_buffer"] = _hybrid.resolvable(
        "`extra_buffer` keeps a state wherever later requests are likely to resume; `no_buffer`"
        " keeps only a finished request's own.",
        "`extra_buffer` if there is room for snapshots",
    )
    max_mamba_cache_size: int | None = _hybrid.option(
        None, "The number of recurrent state slots, in place of a share of memory.", minimum=1
    )
    mamba_track_interval: int = _hybrid.option(
        1024, "Tokens between the snapshots taken in a long prompt.", minimum=1
    )

    speculative_algorithm: Literal["NONE", "NGRAM", "DFLASH"] = _speculation.resolvable(
        "The drafter.", "`DFLASH` with a draft model, else `NGRAM` (`NONE` without determinism)"
    )
    speculative_draft_model_path: str | None = _speculation.option(
        None, "A hub name or a folder that holds a DFlash draft."
    )
    speculative_num_draft_tokens: int = _speculation.resolvable(
        "The most tokens that a request verifies in a step: its last token and the proposals.",
        "the draft's block size, or 16",
        minimum=1,
        maximum=64,
    )

    tp_size: int = _parallel.option(
        1, "Ranks that share the model.", minimum=1, aliases=("tensor_parallel_size", "tp")
    )
    nnodes: int = _parallel.option(1, "Machines that the ranks are spread over.", minimum=1)
    node_rank: int = _parallel.option(0, "This machine's index; 0 serves the API.")
    dist_init_addr: str | None = _parallel.option(None, "HOST:PORT where machine 0 awaits ranks.")
    dist_timeout: float = _parallel.option(
        600.0, "Seconds after which a rank that does not answer counts as hung.", minimum=0.1
    )

    def __post_init__(self) -> None:
        for name, field in FIELDS.items():
            object.__setattr__(self, name, field.clean(getattr(self, name)))

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "ServerArgs":
        """Like the constructor, but it takes aliases, and names the nearest match of a typo."""
        names = {alias: f.name for f in FIELDS.values() for alias in (f.name, *f.option.aliases)}
        values: dict[str, Any] = {}
        for keyword, value in keywords.items():
            if keyword not in names:
                near = difflib.get_close_matches(keyword, FIELDS, n=1)
                hint = f"did you mean {near[0]}?" if near else "see `samewise serve --help`"
                raise ConfigError(f"there is no argument {keyword}; {hint}")
            if names[keyword] in values:
                raise ConfigError(f"{names[keyword]} is given twice, under two of its names")
            values[names[keyword]] = value
        values.setdefault("model_path", None)  # refused by name, not as a TypeError
        return cls(**values)


FIELDS: dict[str, Field] = fields_of(ServerArgs)
