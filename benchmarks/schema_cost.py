"""What a JSON schema costs a decode without speculation: python -m benchmarks.schema_cost"""

import argparse
import json
import statistics
import time

from tests.serving import Server

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "role": {"enum": ["baker", "pilot", "teacher"]},
        "story": {"type": "string"},
    },
    "required": ["name", "age", "role", "story"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 50}


def decode_rate(server: Server, users: int, tokens: int, **fields: object) -> float:
    """Tokens/s after the first. A warm cache leaves the prompt out of it."""
    messages = [{"role": "user", "content": "List fifty people as JSON, each with a short story."}]
    body = {"messages": messages, "n": users, "ignore_eos": True, **fields}

    def seconds(length: int) -> float:
        began = time.perf_counter()
        usage = server.post("/v1/chat/completions", **body, max_tokens=length)["usage"]
        assert usage["completion_tokens"] == users * length
        return time.perf_counter() - began

    seconds(1)
    return users * (tokens - 1) / (seconds(tokens) - seconds(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with Server(options.model, speculative_algorithm="NONE") as server:
        for users in (1, 16):
            pairs = [
                [
                    decode_rate(server, users, options.tokens, seed=seed, json_schema=schema)
                    for schema in (None, SCHEMA)
                ]
                for seed in range(options.runs)
            ]
            free, bound = map(statistics.median, zip(*pairs, strict=True))
            rates = {"free_tokens_per_s": round(free, 1), "schema_tokens_per_s": round(bound, 1)}
            print(json.dumps({"users": users, **rates, "cost": round(1 - bound / free, 3)}))


if __name__ == "__main__":
    main()
