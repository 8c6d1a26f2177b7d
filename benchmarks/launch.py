"""Launch to first token, resident memory, and idle processor use: python -m benchmarks.launch

Run it twice: the first run may download weights and compile kernels.
"""

import argparse
import json
import time
from pathlib import Path

from tests.serving import Server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--idle-seconds", type=float, default=10)
    options = parser.parse_args()
    chat = {"messages": [{"role": "user", "content": "Tell me a story."}], "ignore_eos": True}

    began = time.perf_counter()
    with Server(options.model) as server:
        ready = time.perf_counter() - began
        server.post("/v1/chat/completions", **chat, max_tokens=1)
        first_token = time.perf_counter() - began
        server.post("/v1/chat/completions", **chat, max_tokens=16)

        processes = [server.process, *server.process.children(recursive=True)]
        resident = [process.memory_info().rss / 1e9 for process in processes]
        folder = Path(server.http.get("/model_info").json()["tokenizer_path"])
        weights = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e9

        def used() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        before = used()
        time.sleep(options.idle_seconds)
        figures = {
            "ready_s": ready,
            "first_token_s": first_token,
            "front_gb": resident[0],
            "resident_gb": sum(resident),
            "weights_gb": weights,
            "idle_share_of_a_core": (used() - before) / options.idle_seconds,
        }
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
