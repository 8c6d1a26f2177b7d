"""Multi-head latent attention, run absorbed: all heads attend to one cached [rotary | latent]."""

import torch
from torch import Tensor

from samewise.contracts.cache import TokenCache
from samewise.models.layers.blocks import Pass
from samewise.models.layers.linear import Linear
from samewise.models.layers.rope import Rope, yarn_magnitude
from samewise.models.loader import Fused
from samewise.models.modules import Part
from samewise.models.scope import Scope
from samewise.ops import encoding, specs
from samewise.ops.weights import Weight


class Absorbed:
    """`kv_b_proj` as two stacks: from a query to the latent, and from the latent to a value."""

    def __init__(self, scope: Scope, part: Part, key_size: int, value_size: int) -> None:
        self.ops, self.parts, self.sizes = scope.ops, [part], [key_size, value_size]
        scope.loader.products.append(self)

    def pack(self, fused: list[Fused]) -> None:
        ((_, weight),) = fused
        plain = encoding.decode(weight) if weight.scheme else weight.values
        keys, values = plain.unflatten(0, (-1, sum(self.sizes))).split(self.sizes, dim=1)
        self.to_latent = self.ops.pack(Weight(keys.mT.contiguous()))
        self.to_values = self.ops.pack(Weight(values.contiguous()))


class LatentAttention:
    def __init__(self, scope: Scope) -> None:
        # Only the rotary channels turn, and the latents' norms have an epsilon of their own.
        scope = scope.using(head_dim=scope.config["qk_rope_head_dim"], rms_norm_eps=1e-6)
        config, self.ops = scope.config, scope.ops
        heads, bias = config["num_attention_heads"], config["attention_bias"]
        plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        latent, value, rank = config["kv_lora_rank"], config["v_head_dim"], config["q_lora_rank"]
        self.rope = Rope(scope)
        pairs = torch.arange(rotary)
        if config.get("rope_interleave", True):  # adjacent pairs become the halves that ops turn
            pairs = pairs.view(-1, 2).T.flatten()

        own = scope.share(heads, plain + rotary).view(-1, plain + rotary)
        q_name = "q_b_proj" if rank else "q_proj"  # with a rank, queries have a latent too
        q_parts = [
            scope.matrix(q_name, heads * (plain + rotary), rank, rows=rows)
            for rows in (own[:, plain + pairs].flatten(), own[:, :plain].flatten())
        ]
        kv_parts = [
            scope.matrix("kv_a_proj_with_mqa", latent + rotary, rows=rows, bias=bias)
            for rows in (latent + pairs, torch.arange(latent))
        ]
        self.q_expansion = None
        if rank:
            self.q_expansion = scope.norm("q_a_layernorm", rank), Linear(scope, *q_parts)
            q_parts = [scope.matrix("q_a_proj", rank, bias=bias)]
        self.input = Linear(scope, *kv_parts, *q_parts)
        self.latent_norm = scope.norm("kv_a_layernorm", latent)

        rows = scope.share(heads, plain + value)
        up = scope.matrix("kv_b_proj", heads * (plain + value), latent, rows=rows, role="latent")
        self.absorbed = Absorbed(scope, up, plain, value)
        hidden, columns = config["hidden_size"], scope.share(heads, value)
        output = scope.matrix("o_proj", hidden, heads * value, columns=columns, bias=bias)
        self.output = Linear(scope, output)

        scale, scaling = (plain + rotary) ** -0.5, config["rope_parameters"]
        if scaling["rope_type"] != "default" and scaling.get("mscale_all_dim"):
            scale *= yarn_magnitude(scaling["factor"], scaling["mscale_all_dim"]) ** 2
        self.spec = specs.Attention(len(own), scale)
        self.cache = scope.cache(TokenCache(1, rotary + latent, latent, value_in_key=True))

    def __call__(self, x: Tensor, run: Pass, residual: Tensor | None) -> Tensor:
        ops, cache, batch = self.ops, run.step.storage[self.cache], run.step.batch
        k_rotary, latent, *query = self.input.split(x)
        if self.q_expansion:
            norm, expand = self.q_expansion
            query = expand.split(ops.norm(query[0], norm))
        q_rotary, q_plain = query
        q_latent = ops.linear_per_head(q_plain, self.absorbed.to_latent)
        q = ops.concat([q_rotary, q_latent], self.spec.heads)
        k = ops.concat([k_rotary, ops.norm(latent, self.latent_norm)])
        turned = ops.rotate_and_cache(q, k, None, self.rope.angles(run), cache, batch)
        assert turned is not None
        mixed = ops.attention(turned, cache, batch, self.spec)
        return self.output(ops.linear_per_head(mixed, self.absorbed.to_values), residual)
