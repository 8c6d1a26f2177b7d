"""The least time that a CPU needs for a workload, from the bytes and operations of its model."""

from math import prod

from samewise.args import ServerArgs, resolve
from samewise.contracts.cache import StateCache
from samewise.models.build import outline
from samewise.models.precision import Precision
from samewise.ops.cpu.vectors import HAS_BF16_DOT

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "fp8_e4m3": 1}
WEIGHT_BYTES = {"float32": 4, "bfloat16": 1.5 if HAS_BF16_DOT else 2}  # see `ops.cpu.slim`


def _float32_rate(machine):
    return machine.bfloat16_flops / (2 if HAS_BF16_DOT else 1)


class Roofline:
    def __init__(self, model, flags):
        context = resolve(ServerArgs(model_path=model, **flags))
        self.args, self.config = context.args, context.model.config
        declared = outline(context.model)
        self.schemes = Precision(context, declared.modules).schemes
        self.caches = declared.caches

    def seconds(self, machine, requests, prompt_tokens, output_tokens, scored=False):
        """All the prompts in one pass, then one step for each further token of them all."""
        prefill = self.step_seconds(machine, requests, prompt_tokens, prompt_tokens / 2, scored)
        step = self.step_seconds(machine, requests, 1, prompt_tokens + output_tokens / 2)
        return prefill + (output_tokens - 1) * step

    def step_seconds(self, machine, requests, rows, context, scored=False):
        """For `rows` rows of each request, which see `context` tokens on average."""
        products = self._products(machine, requests * rows, requests * (rows if scored else 1))
        return products + self._mixing(machine, requests, rows, context)

    def _products(self, machine, rows, head_rows):
        """Each matrix takes the longer of reading it and multiplying by it."""
        total = 0.0
        for module, scheme in self.schemes.items():
            *stack, outputs, inputs = module.shape
            uses, read = {"head": head_rows, "embedding": 0}.get(module.role, rows), 1
            if stack:
                chosen = self.config["num_experts_per_tok"]
                uses, read = rows * chosen, stack[0] * (1 - (1 - chosen / stack[0]) ** rows)
            plain_bytes = inputs * WEIGHT_BYTES[self.args.dtype]
            row_bytes = scheme.row_bytes(inputs) if scheme else plain_bytes
            integers = scheme and scheme.activation_format == "int8"
            rate = machine.int8_ops if integers else self._float_rate(machine)
            if uses:
                reading = read * outputs * row_bytes / machine.read_bytes_per_s
                total += max(reading, 2 * uses * outputs * inputs / rate)
        return total

    def _mixing(self, machine, requests, rows, context):
        """Attention and recurrences, for `rows` rows of each request."""
        total = 0.0
        for cache in self.caches:
            if isinstance(cache, StateCache):  # read and written in float32
                moved = 8 * prod(cache.shape)
                computing = 4 * rows * prod(cache.shape) / _float32_rate(machine)
            else:
                seen = min(context, cache.window or context)
                moved = seen * cache.elements_per_token * ITEM_BYTES[self.args.kv_cache_dtype]
                channels = self.config["num_attention_heads"] * (cache.key_size + cache.value_size)
                computing = 2 * rows * seen * channels / self._float_rate(machine)
            total += requests * max(moved / machine.read_bytes_per_s, computing)
        return total

    def _float_rate(self, machine):
        return _float32_rate(machine) if self.args.dtype == "float32" else machine.bfloat16_flops
