"""The same requests through each interface.

A client returns `send(requests) -> (seconds, prompt tokens computed, tokens generated)`, or None
for a feature that its interface lacks.
"""

import http.client
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from samewise import Engine
from samewise.args import ServerArgs
from samewise.batch.runner import answer_locally, run_batch
from tests.serving import Server


class Request(NamedTuple):
    prompt: list[int]
    output_tokens: int
    fields: dict

    def for_openai(self):
        """The route and the body."""
        body = {"max_tokens": self.output_tokens, **self.fields}
        if "tools" not in body:
            return "/v1/completions", body | {"prompt": self.prompt}
        question = {"role": "user", "content": f"Count from {self.prompt[0]}."}
        return "/v1/chat/completions", body | {"messages": [question]}


def _totals(seconds, usages):
    cached = sum((u.get("prompt_tokens_details") or u).get("cached_tokens", 0) for u in usages)
    prompt, output = (sum(u[f"{side}_tokens"] for u in usages) for side in ("prompt", "completion"))
    return seconds, prompt - cached, output


def engine_client(stack, model, flags):
    engine = stack.enter_context(Engine(model, **flags))

    def send(requests):
        params = {"max_new_tokens": requests[0].output_tokens, **requests[0].fields}
        if "tools" in params:
            return None
        top, scored = params.pop("logprobs", 0), params.pop("echo", False)
        began = time.perf_counter()
        results = engine.generate(
            input_ids=[request.prompt for request in requests],
            sampling_params=params,
            return_logprob=bool(top),
            top_logprobs_num=top,
            logprob_start_len=0 if scored else -1,
        )
        return _totals(time.perf_counter() - began, [result["meta_info"] for result in results])

    return send


def http_client(stack, model, flags, stream):
    address = stack.enter_context(Server(model, **flags)).url.removeprefix("http://")
    extra = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}

    def post(request):
        route, body = request.for_openai()
        connection = http.client.HTTPConnection(address, timeout=600)
        headers = {"Content-Type": "application/json"}
        connection.request("POST", route, json.dumps(body | extra), headers)
        response = connection.getresponse()
        text = response.read()
        connection.close()
        assert response.status == 200, text
        return text.split(b"data: ")[-2] if stream else text

    def send(requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            began = time.perf_counter()
            replies = list(pool.map(post, requests))
            seconds = time.perf_counter() - began
        return _totals(seconds, [json.loads(reply)["usage"] for reply in replies])

    return send


def batch_client(stack, model, flags):
    """Each job starts its own engine, and the clock starts once that is loaded."""
    args = ServerArgs(model_path=model, **flags)

    def send(requests):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lines = [
            {"custom_id": str(number), "method": "POST", "url": route, "body": body}
            for number, (route, body) in enumerate(request.for_openai() for request in requests)
        ]
        (folder / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        times = []

        def clocked(items):
            times.append(time.perf_counter())
            yield from items

        def answer(args, items, write):
            def write_and_clock(result):
                write(result)
                times.append(time.perf_counter())

            answer_locally(args, clocked(items), write_and_clock)

        run_batch(args, folder / "in.jsonl", folder / "out.jsonl", answer)
        results = map(json.loads, (folder / "out.jsonl").read_bytes().splitlines())
        return _totals(times[-1] - times[0], [r["response"]["body"]["usage"] for r in results])

    return send


CLIENTS = {
    "Engine": engine_client,
    "HTTP": partial(http_client, stream=False),
    "streamed": partial(http_client, stream=True),
    "batch": batch_client,
}
