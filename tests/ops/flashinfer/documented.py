"""FlashInfer's wrappers as its documentation describes them, in plain torch.

Each call is first bound against the signature of the installed library.
"""

import inspect
import math

import flashinfer
import torch


class Documented:
    real: type

    def __init__(self, *arguments, **keywords):
        self.created, self.plans = self.bind("__init__", arguments, keywords), 0

    def bind(self, method, arguments, keywords):
        bound = inspect.signature(getattr(self.real, method)).bind(self, *arguments, **keywords)
        bound.apply_defaults()
        return bound.arguments

    def plan(self, *arguments, **keywords):
        self.planned = self.bind("plan", arguments, keywords)
        self.plans += 1
        tables = [self.planned[name] for name in self.tables]
        assert all(table.dtype == torch.int32 for table in tables)
        rows = int(tables[0][-1])
        self.most_rows = getattr(self, "most_rows", rows)
        if self.created["use_cuda_graph"]:
            assert rows <= self.most_rows
            for table, name in zip(tables, self.buffers, strict=True):
                room = len(self.created[name])
                assert len(table) <= room if "indices" in name else len(table) == room

    def sequences(self):
        starts, page_starts, pages, last = (self.planned[name] for name in self.tables)
        for s in range(len(last)):
            if starts[s] < starts[s + 1]:
                held = pages[page_starts[s] : page_starts[s + 1]].long()
                yield slice(starts[s], starts[s + 1]), held, int(last[s])

    def attend(self, q, keys, values, window_left=-1, soft_cap=None):
        """`[rows, heads, size]`, and the base-2 log of each softmax's sum."""
        group = q.shape[1] // keys.shape[1]
        keys, values = (part.float().repeat_interleave(group, 1) for part in (keys, values))
        scores = torch.einsum("thd,lhd->thl", q.float(), keys) * self.planned["sm_scale"]
        if soft_cap:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        back = torch.arange(len(keys) - len(q), len(keys))[:, None, None] - torch.arange(len(keys))
        hidden = (back < 0) & self.planned["causal"] | (back > window_left) & (window_left >= 0)
        scores = scores.masked_fill(hidden, -torch.inf)
        out = torch.einsum("thl,lhd->thd", scores.softmax(2), values)
        return out, scores.logsumexp(2) / math.log(2)


class Paged(Documented):
    real = flashinfer.BatchPrefillWithPagedKVCacheWrapper
    tables = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")
    buffers = tuple(f"{name}_buf" for name in tables)

    def run(self, *arguments, **keywords):
        call, plan = self.bind("run", arguments, keywords), self.planned
        q, cache, page_size = call["q"], call["paged_kv_cache"], plan["page_size"]
        assert self.created["kv_layout"] == "HND"
        assert q.shape == (plan["qo_indptr"][-1], plan["num_qo_heads"], plan["head_dim_qk"])
        assert cache[0].shape[1:] == (plan["num_kv_heads"], page_size, plan["head_dim_qk"])
        assert (q.dtype, cache[0].dtype) == (plan["q_data_type"], plan["kv_data_type"])
        for rows, pages, last in self.sequences():
            assert 1 <= last <= page_size
            length = (len(pages) - 1) * page_size + last
            k, v = (part.float()[pages].transpose(1, 2).flatten(0, 1)[:length] for part in cache)
            limits = plan["window_left"], plan["logits_soft_cap"]
            call["out"][rows] = self.attend(q[rows], k, v, *limits)[0]


class Latent(Documented):
    real = flashinfer.mla.BatchMLAPagedAttentionWrapper
    tables = buffers = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")

    def run(self, *arguments, **keywords):
        call, plan = self.bind("run", arguments, keywords), self.planned
        latent, rotary = call["ckv_cache"], call["kpe_cache"]
        assert latent.shape[1:] == (plan["page_size"], plan["head_dim_ckv"])
        assert rotary.shape[1:] == (plan["page_size"], plan["head_dim_kpe"])
        q, keys = torch.cat([call["q_nope"], call["q_pe"]], 2), torch.cat([latent, rotary], 2)
        assert q.shape[:2] == (plan["qo_indptr"][-1], plan["num_heads"])
        out = torch.empty_like(call["q_nope"]) if call["out"] is None else call["out"]
        lse = torch.empty(q.shape[:2])
        for rows, pages, length in self.sequences():
            assert len(pages) == math.ceil(length / plan["page_size"])
            k, v = (part[pages].flatten(0, 1)[:length, None] for part in (keys, latent))
            out[rows], lse[rows] = self.attend(q[rows], k, v)
        return (out, lse) if call["return_lse"] else out
