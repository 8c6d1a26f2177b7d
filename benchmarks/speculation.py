"""Adaptive n-gram drafts against none, on the same requests: copying, editing and sampled text.

python -m benchmarks.speculation [--model M] [--repeats N] [--only copy,edit]
"""

import argparse
import time

from samewise import Engine

PASSAGE = """The harbour at Velmouth silts up every few winters, and the town has argued about it \
for two centuries. The first dredger was a barge with a chain of iron buckets, turned by a pair of \
blind horses. It sank in its second season. A steam dredger followed in 1871 and worked until the \
war, when its boiler was taken for a minesweeper. Since then the council has hired a ship from the \
next county, which arrives late, charges by the tide and leaves the mud just beyond the point, \
from where the current carries it back. The fishermen say that the old wall was built at the wrong \
angle. The engineers say that no angle would help, because the river has moved."""
CODE = '''def summarize(orders, tax_rate):
    """Return the total, the tax and the largest order for each customer."""
    report = {}
    for order in orders:
        entry = report.setdefault(order.customer, {"total": 0.0, "largest": None})
        entry["total"] += order.price * order.quantity
        if entry["largest"] is None or order.price > entry["largest"].price:
            entry["largest"] = order
    for customer, entry in report.items():
        entry["tax"] = round(entry["total"] * tax_rate, 2)
        if entry["total"] > 1000:
            print(f"{customer} qualifies for a discount")
    return report'''
GREEDY = {"temperature": 0, "max_new_tokens": 160}
SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "sampling_seed": 1, "ignore_eos": True}
TOPICS = ("tides", "bread", "chess", "glaciers", "bees", "bridges", "sleep", "maps")
WORKLOADS = {
    "copy": ([f"Repeat this text word for word.\n\n{PASSAGE}"], GREEDY),
    "edit": ([f"Rename `report` to `result` in this code.\n\n```python\n{CODE}\n```"], GREEDY),
    "sampled": (["Write a story about a lighthouse."], SAMPLED | {"max_new_tokens": 128}),
    "sampled-16": (
        [f"Write {form} about {topic}." for topic in TOPICS for form in ("an essay", "a story")],
        SAMPLED | {"max_new_tokens": 64},
    ),
}


def run(engine, prompts, sampling, draft_tokens):
    """Seconds and results, from an empty cache. The time includes reading the prompts."""
    engine.flush_cache()
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    began = time.perf_counter()
    results = engine.chat(chats, sampling, speculative_num_draft_tokens=draft_tokens)
    return time.perf_counter() - began, results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default=",".join(WORKLOADS))
    options = parser.parse_args()
    print(f"{'Tokens/s':12}{'off':>8}{'n-grams':>9}{'ratio':>7}{'a step':>8}  identical")
    with Engine(options.model, speculative_algorithm="NGRAM") as engine:
        for name in options.only.split(","):
            runs = [
                run(engine, *WORKLOADS[name], draft_tokens)
                for _ in range(options.repeats)
                for draft_tokens in (0, None)
            ]
            off, on = (min(seconds for seconds, _ in runs[first::2]) for first in (0, 1))
            outputs = [[result["output_ids"] for result in results] for _, results in runs]
            tokens = sum(map(len, outputs[0]))
            infos = [result["meta_info"] for result in runs[-1][1]]
            steps = sum(info.get("spec_verify_ct") or info["completion_tokens"] for info in infos)
            same = all(output == outputs[0] for output in outputs)
            speeds = f"{tokens / off:8.1f}{tokens / on:9.1f}{off / on:7.2f}"
            print(f"{name:12}{speeds}{tokens / steps:8.2f}  {same}")


if __name__ == "__main__":
    main()
