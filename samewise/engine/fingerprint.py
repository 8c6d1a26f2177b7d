"""Names everything besides the request that an answer's bits depend on."""

import hashlib
from collections.abc import Iterator
from importlib.metadata import distributions, version
from pathlib import Path

import msgspec

from samewise.args import Context

_SAMPLE_BYTES = 2**16


def fingerprint(context: Context) -> str:
    args = context.args
    platform = context.platform
    hardware = f"sm{platform.sm}" if args.device == "cuda" else platform.machine
    features = platform.cpu_features if args.device == "cpu" else ()
    compiler = ("numba", "llvmlite") if args.attention_backend == "cpu" else ("triton",)
    libraries = [each.version for name in ("torch", *compiler) for each in distributions(name=name)]
    settings = (features, libraries, args.kv_cache_dtype, args.quantization_rules, args.tp_size)
    digest = hashlib.sha256(msgspec.json.encode((context.model.raw, settings), order="sorted"))
    for sample in sample_weights(context):
        digest.update(sample)
    parts = [
        f"samewise-{version('samewise')}",
        args.attention_backend,
        hardware,
        args.dtype,
        args.quantization,
        None if args.enable_deterministic_inference else "nondeterministic",
        digest.hexdigest()[:12],
    ]
    return "-".join(part for part in parts if part)


def sample_weights(context: Context) -> Iterator[bytes]:
    """Reading whole files would double the launch time. A fine-tune differs in any sample."""
    if context.args.load_format == "dummy":
        yield str(context.args.random_seed).encode()
        return
    for path in sorted(Path(context.model.folder).glob("*.safetensors")):
        with path.open("rb") as file:
            for eighth in range(8):
                file.seek(path.stat().st_size * eighth // 8)
                yield file.read(_SAMPLE_BYTES)
