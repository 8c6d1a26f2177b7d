"""Generate in your own program: python examples/offline.py [MODEL]"""

import sys

from samewise import Engine

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
params = {"max_new_tokens": 16, "temperature": 0.8, "sampling_seed": 1}
prompts = ["The capital of France is", "A good name for a cat is", "def add(a, b):"]

with Engine(model_path=model) as engine:
    together = engine.generate(prompts, params, return_logprob=True)
    for prompt, result in zip(prompts, together, strict=True):
        print(repr(prompt), "->", repr(result["text"]))

    # Alone, and now from the cache, a prompt gets the same tokens and the same logprobs.
    alone = engine.generate(prompts[0], params, return_logprob=True)
    rows = [result["meta_info"]["output_token_logprobs"] for result in (alone, together[0])]
    print("Same to the last bit:", rows[0] == rows[1])

    # Each chunk of a stream holds all the text so far.
    question = [{"role": "user", "content": "What is the capital of France?"}]
    shown = 0
    for chunk in engine.chat(question, {"temperature": 0, "max_new_tokens": 16}, stream=True):
        print(chunk["text"][shown:], end="", flush=True)
        shown = len(chunk["text"])
    print()
