"""Compile kernels without their GPU: `python -m tests.ops.triton.ahead_of_time SM [NAME...]`

A name is a workload, which calls ops as a model would, or a recipe of `tests.checkpoints`. Triton
is told that the machine has the given SM, and each launch compiles its kernel instead of running
it. A kernel joins the check by being launched from a workload. Prints one JSON line for each.
"""

import json
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from samewise.args import ServerArgs, resolve
from samewise.contracts.cache import CacheLayout, TokenCache
from samewise.contracts.schemes import SCHEMES
from samewise.executor.pools import Pools
from samewise.models import load_model
from samewise.models.base import Step
from samewise.ops.base import OpsSettings
from samewise.ops.batch import Batch, PageMap, SamplingBatch, StateSpans
from samewise.ops.encoding import quantize
from samewise.ops.specs import Activation, Attention, Decay, Norm, Routing
from samewise.ops.triton import TritonOps, matmul, tiles
from samewise.ops.weights import Weight
from tests.checkpoints import tiny_checkpoint

WORKLOADS = {}


def workload(function):
    WORKLOADS[function.__name__] = function
    return function


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def activations(ops, rows, channels):
    return torch.empty(rows, channels, dtype=ops.dtype)


def padding(rows):
    pages = PageMap(integers(rows), integers(rows))
    spans = StateSpans(*map(integers, (1, rows, rows, rows, rows)))
    sizes = (1, 1, rows, rows, rows + 1, rows, rows + 1)
    return Batch(*map(integers, sizes), pages, pages, spans)


def variants(ops):
    """The back end with each choice that changes its tiles."""
    for dtype, deterministic in ((ops.dtype, True), (ops.dtype, False), (torch.float32, True)):
        yield TritonOps(OpsSettings(ops.settings.device, dtype, dtype, 1, deterministic))


def attend(ops, declared, spec, rows=1024):
    batch, cache = padding(rows), ops.new_cache(declared, 2, 16)
    ops.begin_step(batch, batch)
    ops.attention(activations(ops, rows, spec.heads * declared.key_size), cache, batch, spec)


@workload
def product(ops):
    matrix = ops.pack(Weight(torch.empty(512, 256)), activation=Activation("silu", gated=True))
    ops.linear(activations(ops, 16, 256), matrix)


@workload
def every_product_tile(ops):
    for variant in variants(ops):
        plain = variant.pack(Weight(torch.empty(512, 256)))
        for tile in tiles.product_tiles(variant.dtype, variant.settings.deterministic):
            x, residual = activations(variant, 16, 256), activations(variant, 16, 512)
            matmul.matmul(x, plain, tile, variant.dtype, residual)
            matmul.matmul(x, plain, tile, torch.float32)


@workload
def epilogues(ops):
    x, ones = activations(ops, 16, 100), torch.ones(70)
    for activation in (
        Activation("gelu_tanh", gated=True),
        Activation("swiglu_oai", gated=True, limit=7.0),
        Activation("soft_cap", limit=30.0),
        Activation("relu2"),
    ):
        ops.linear(x, ops.pack(Weight(torch.empty(70, 100)), ones, ones, activation))
    ops.linear_per_head(x, ops.pack(Weight(torch.empty(5, 40, 20))))


@workload
def row_ops(ops):
    x = activations(ops, 4, 4096)
    ops.embed(integers(4), ops.pack(Weight(torch.empty(16, 4096))))
    ops.norm(x, Norm(torch.ones(4096), 4096, 1e-6), x)
    ops.gate(x, x, "sigmoid")
    ops.add(x, x)
    ops.concat([x, x], 32)
    norm, cache = Norm(torch.ones(128), 128, 1e-6), ops.new_cache(TokenCache(8, 128, 128), 2, 16)
    angles = ops.angles(integers(4), torch.ones(64))
    ops.rotate_and_cache(x, x[:, :1024], x[:, :1024], angles, cache, padding(4), norm, norm)


@workload
def attention(ops):
    attend(ops, TokenCache(8, 64, 64), Attention(32, 0.1), rows=1)


@workload
def every_attention_tile(ops):
    for variant in variants(ops):
        for size in (64, 128, 256, 512):
            attend(variant, TokenCache(2, size, size), Attention(8, 0.1))
        attend(variant, TokenCache(1, 576, 512, value_in_key=True), Attention(16, 0.1))


@workload
def attention_features(ops):
    spec = Attention(8, 0.1, window=128, causal=False, soft_cap=50.0, sinks=torch.ones(8))
    attend(ops, TokenCache(2, 80, 80, window=128), spec)
    ops = TritonOps(OpsSettings(ops.settings.device, ops.dtype, torch.float8_e4m3fn))
    attend(ops, TokenCache(1, 576, 512, value_in_key=True), Attention(16, 0.1))
    for size in (128, 256, 512):
        attend(ops, TokenCache(2, size, size), Attention(8, 0.1))
    x, cache = activations(ops, 4, 256), ops.new_cache(TokenCache(2, 128, 128), 2, 16)
    ops.rotate_and_cache(None, x, x, None, cache, padding(4))


@workload
def sampling(ops):
    reals, counts = torch.zeros(1), integers(1)
    picks = SamplingBatch(
        reals, counts, reals, reals, counts.long(), counts, counts, counts,
        integers(2), integers(1, 3), counts, integers(1, 4748),
    )  # fmt: skip
    ops.sample(torch.empty(1, 151936), picks)


@workload
def recurrences(ops):
    x, spans = activations(ops, 32, 2048), padding(32).spans
    steps, decay = x[:, :16], Decay(torch.ones(16), torch.ones(16))
    ops.short_conv(x, torch.ones(4, 2048), None, "silu", torch.empty(2, 3, 2048), spans)
    states = torch.empty(2, 16, 128, 128)
    ops.gated_delta(x, x, x, steps, steps, decay, states, spans)
    ops.mamba2(x, x[:, :128], x[:, :128], steps, torch.ones(16), decay, states, spans)


@workload
def routing(ops):
    grouped = Routing(8, "sigmoid", bias=torch.ones(256), groups=8, top_groups=4, group_top=2)
    ops.route(torch.empty(4, 256), grouped)


@workload
def experts(ops):
    up = ops.pack(Weight(torch.empty(4, 512, 256)), activation=Activation("silu", gated=True))
    x, down = activations(ops, 16, 256), ops.pack(Weight(torch.empty(4, 256, 256)))
    ops.experts(x, up, down, *ops.route(x[:, :4], Routing(2)), x)


@workload
def low_precision(ops):
    for scheme in (SCHEMES["int4"], SCHEMES["fp8"]):
        matrix = ops.pack(quantize(torch.ones(64, 576), scheme))
        ops.linear(activations(ops, 16, 576), matrix)


@workload
def every_low_precision_tile(ops):
    x = activations(ops, 16, 1024)
    for scheme in SCHEMES.values():
        matrix = ops.pack(quantize(torch.ones(64, 1024), scheme))
        ops.embed(integers(4), matrix)
        for deterministic in (True, False):
            for tile in tiles.product_tiles(ops.dtype, deterministic):
                matmul.matmul(x, matrix, tile, ops.dtype)


def one_step(ops, family):
    """A tiny model's own kernels, whose absent operands and odd sizes the workloads may lack."""
    folder = tiny_checkpoint(family)
    model = load_model(resolve(ServerArgs(model_path=str(folder), load_format="dummy")), ops)
    step = Step(padding(16), Pools(model.caches, CacheLayout(16, 0), ops).storage)
    ops.begin_step(step.batch, step.batch)
    ops.record(lambda: model.logits(model.forward(step)[0]), step.batch.rows, "body").run()


def pretend(sm):
    """Make launches compile for `sm`. Returns the kernels, by hash, as they are compiled."""
    properties = SimpleNamespace(get_device_properties=lambda _: {"multiprocessor_count": 132})
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        utils=properties,
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return compiled


def main(sm, names):
    compiled, dtype = pretend(sm), torch.bfloat16 if sm >= 80 else torch.float16
    for name in names or WORKLOADS:
        work = WORKLOADS.get(name) or partial(one_step, family=name)
        work(TritonOps(OpsSettings(torch.device("cpu"), dtype, dtype)))
    for kernel in compiled.values():
        facts = {
            "name": kernel.name,
            "shared_memory": kernel.metadata.shared,
            "starts_early": kernel.metadata.launch_pdl,
            "waits": "griddepcontrol.wait" in kernel.asm["ptx"],
            "binary_bytes": len(kernel.asm["cubin"]),
        }
        print(json.dumps(facts))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
