"""Build one rank's executor from the resolved arguments."""

import torch

from samewise.args import Context
from samewise.contracts.errors import ConfigError
from samewise.executor.executor import Executor
from samewise.ops import create_ops
from samewise.ops.base import Ops, OpsSettings
from samewise.ops.mailbox import Mailbox
from samewise.ops.ranks import Ranks


def open_ops(context: Context, rank: int = 0, mailbox: Mailbox | None = None) -> Ops:
    args = context.args
    local_ranks = args.tp_size // args.nnodes
    device = torch.device(args.device)
    if device.type == "cuda":
        device = torch.device("cuda", rank % local_ranks)
        torch.cuda.set_device(device)
    dtype = getattr(torch, args.dtype)
    deterministic = bool(args.enable_deterministic_inference)
    settings = OpsSettings(
        device=device,
        dtype=dtype,
        kv_dtype=torch.float8_e4m3fn if args.kv_cache_dtype == "fp8_e4m3" else dtype,
        threads=args.threads,
        deterministic=deterministic,
        graphs=not args.disable_cuda_graph,
        ranks=Ranks(rank, args.tp_size, deterministic, mailbox),
    )
    torch.set_num_threads(settings.threads)
    return create_ops(args.attention_backend, settings)


def build_executor(context: Context, rank: int = 0, mailbox: Mailbox | None = None) -> Executor:
    try:
        executor = Executor(context, open_ops(context, rank, mailbox))
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            "The model does not fit in the GPU's free memory. Use --quantization, a larger "
            "--tp-size or a smaller --chunked-prefill-size, or stop what else uses the GPU."
        ) from error
    if context.args.attention_backend != "reference":
        torch.set_num_threads(1)  # torch's spinning workers would take cores from the kernels
    return executor
