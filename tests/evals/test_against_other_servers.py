"""A server that is not samewise: stricter about fields, and not always deterministic."""

import asyncio
import json
import random

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer

from samewise.evals.client import ServerError, connect
from samewise.evals.determinism import check_determinism
from samewise.evals.load import measure_load


def against(handler, measure):
    async def run():
        app = web.Application()
        app.router.add_post("/v1/completions", handler)
        async with LocalServer(app) as server, connect(str(server.make_url("")), None) as client:
            return await measure(client)

    return asyncio.run(run())


def check(handler):
    return against(handler, lambda c: check_determinism(c, "completions", "abc", {}, concurrency=3))


def test_differences_are_counted_where_they_arise():
    calls = iter(range(-1, 100))  # a probe, then four runs of three prompts

    async def handler(request):
        body = await request.json()
        if "cache_salt" in body:
            return web.json_response({"error": "unknown field"}, status=400)
        run, prompt = next(calls) // 3, body["prompt"]
        tokens, values = ["x", "y"], [-1.0, -2.0]
        if run == 1 and prompt != "a":
            values[0] = -1.25
        if run == 2 and prompt == "a":
            tokens[1], values[1] = "z", -9.0
        logprobs = {"tokens": tokens, "token_logprobs": values}
        return web.json_response({"choices": [{"text": "".join(tokens), "logprobs": logprobs}]})

    report = check(handler)
    assert not report["identical"]
    assert [list(run.values())[:3] for run in report["runs"].values()] == [
        [0, 2, 0.25],
        [1, 1, 0],
        [0, 0, 0],
    ]


def test_missing_logprobs_are_not_called_equal():
    async def handler(request):
        return web.json_response({"choices": [{"text": "same"}]})

    assert check(handler)["runs"]["cached"]["logprobs_differ"] is None


def test_a_page_that_is_not_the_api_is_refused():
    async def handler(request):
        return web.Response(text="<html>")

    with pytest.raises(ServerError, match="did not answer in JSON"):
        check(handler)


def test_bench_reports_broken_streams_and_keeps_to_its_concurrency():
    open_now, most = set(), 0

    async def handler(request):
        nonlocal most
        prompt = (await request.json())["prompt"]
        open_now.add(prompt)
        most = max(most, len(open_now))
        await asyncio.sleep(0.01)
        open_now.remove(prompt)
        events = [": ping", 'data: {"choices": [{"text": "x"}]}']
        if prompt != "b":
            events += [
                'data:{"choices": [{"text": "y", "finish_reason": "length"}]}',
                "data: [DONE]",
            ]
        return web.Response(text="\r\n\r\n".join(events))

    report = against(
        handler, lambda c: measure_load(c, "completions", "abcde", {}, 2, None, random.Random(0))
    )
    assert (report["completed"], report["failed"], report["output_tokens"]) == (4, 1, 8)
    assert "without a finish_reason" in report["first_error"]
    assert most <= 2


def test_the_first_request_keeps_to_the_settings_of_the_others():
    settings = {"max_tokens": 8, "min_tokens": 8}

    async def handler(request):
        body = await request.json()
        if body["min_tokens"] > body["max_tokens"]:
            return web.json_response({"error": "min_tokens is above max_tokens"}, status=400)
        choice = {"text": "x", "finish_reason": "length"}
        if "logprobs" in body:
            choice["logprobs"] = {"tokens": ["x"], "token_logprobs": [-1.0]}
        return web.Response(text="data: " * ("stream" in body) + json.dumps({"choices": [choice]}))

    rng = random.Random(0)
    load = against(handler, lambda c: measure_load(c, "completions", "ab", settings, 1, None, rng))
    assert load["completed"] == 2
    report = against(handler, lambda c: check_determinism(c, "completions", "ab", settings, 2))
    assert report["runs"]["cached"]["logprobs_differ"] == 0
