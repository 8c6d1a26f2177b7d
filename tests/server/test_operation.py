"""The native routes, the key, the queue, and clients that leave or dawdle."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import samewise
from tests.server.scripted import SCRIPT
from tests.serving import wait_until

ENDLESS = {"prompt": "Go on", "ignore_eos": True}


@contextmanager
def unread_request(server, path="/v1/completions", **body):
    """Sends a request and reads nothing. Leaving the block hangs up."""
    content = json.dumps(body).encode()
    headers = [f"POST {path} HTTP/1.1", "Host: test", "Content-Type: application/json"]
    headers += [f"Authorization: {server.http.headers['Authorization']}"]
    headers += [f"Content-Length: {len(content)}", "", ""]
    address = server.http.base_url
    with socket.create_connection((address.host, address.port)) as connection:
        connection.sendall("\r\n".join(headers).encode() + content)
        yield connection


def wait_for_load(server, running, waiting):
    wait_until(
        lambda: [server.state()[key] for key in ("running", "waiting")] == [running, waiting]
    )


def test_generate_takes_lists_and_streams_all_the_text_so_far(server):
    params = {"max_new_tokens": 5, "temperature": 0}
    good, bad, last = server.post("/generate", text=["A", "a " * 300, "B"], sampling_params=params)
    assert "256 tokens" in bad["error"] and bad["meta_info"]["finish_reason"]["type"] == "abort"
    assert last["text"] == server.post("/generate", text="B", sampling_params=params)["text"]

    body = {"text": "A", "sampling_params": params, "stream": True}
    *events, done = server.http.post("/generate", json=body).text.strip().split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert done == "data: [DONE]"
    assert all(good["text"].startswith(chunk["text"]) for chunk in chunks)
    assert chunks[-1]["output_ids"] == good["output_ids"]
    assert chunks[-1]["meta_info"]["finish_reason"] == {"type": "length", "length": 5}


def test_the_small_routes(server):
    tokens = server.post("/tokenize", prompt="Hello 🦜")["tokens"]
    assert server.post("/detokenize", tokens=tokens)["text"] == "Hello 🦜"
    [model] = server.client.models.list()
    assert server.client.models.retrieve(model.id) == model
    info = server.http.get("/model_info").json()
    assert (info["served_model_name"], info["max_model_len"]) == (model.id, 256)
    assert server.http.get("/health_generate").status_code == 200
    assert "error" in server.http.get("/no_such_route").json()


def test_the_fingerprint_names_what_the_bits_depend_on(server, scripted):
    one, other = (s.post("/v1/completions", prompt="A", max_tokens=1) for s in (server, scripted))
    assert one["system_fingerprint"] != other["system_fingerprint"]
    assert {"samewise", "cpu", "float32"} <= set(one["system_fingerprint"].split("-"))


def test_metrics_count_what_was_served(server):
    def read():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {s.name: s.value for family in families for s in family.samples if not s.labels}

    before = read()
    server.post("/v1/completions", prompt=[7, 8, 9], max_tokens=5, ignore_eos=True)
    added = {name.removeprefix("samewise_"): value - before[name] for name, value in read().items()}
    assert (added["prompt_tokens_total"], added["generation_tokens_total"]) == (3, 5)
    assert added["time_to_first_token_seconds_count"] == 1
    assert added["inter_token_latency_seconds_count"] == 4
    assert added["inter_token_latency_seconds_sum"] > 0
    assert {"queued_requests", "cache_hit_rate", "preemptions_total", "spec_accept_length"} < {
        *added
    }


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/generate"])
@pytest.mark.parametrize("which", ["server", "scripted"])  # the second has recurrent state
def test_a_salt_keeps_tenants_apart(request, which, path):
    server, text = request.getfixturevalue(which), "A secret that only one tenant knows. " * 4
    server.post("/flush_cache")

    def hit(salt):
        if path == "/generate":
            params = {"max_new_tokens": 1}
            meta = server.post(path, text=text, sampling_params=params, cache_salt=salt)[
                "meta_info"
            ]
            return meta["cached_tokens"] > 0
        prompt = (
            {"messages": [{"role": "user", "content": text}]}
            if "chat" in path
            else {"prompt": text}
        )
        usage = server.post(path, **prompt, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [hit(salt) for salt in ("a", "a", "b", None)] == [False, True, False, False]


def test_the_models_defaults_are_logged_and_yield_to_the_request(scripted):
    def text(**params):
        params |= {"temperature": 5, "max_new_tokens": 3, "seed": 0, "skip_special_tokens": False}
        return scripted.post("/generate", text="A", sampling_params=params)["text"]

    assert text() == "".join(SCRIPT[:3]) != text(top_k=-1)
    assert "top_k=1 (generation_config.json)" in scripted.log


def test_the_key_guards_every_route_but_health_and_is_never_shown(scripted):
    paths = scripted.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", path) for path in ("/openapi.json", "/docs", "/get_server_info", "/health/")]
    with httpx.Client(base_url=scripted.url, trust_env=False) as stranger:
        for key in (None, "Bearer wrong", "open-sesame", "Bearer é".encode()):
            headers = {"Authorization": key} if key else {}
            statuses = {r: stranger.request(*r, headers=headers).status_code for r in routes}
            assert statuses == dict.fromkeys(routes, 401) | {("get", "/health"): 200}
    scripted.post("/v1/completions", prompt="A private matter", max_tokens=1)
    shown = scripted.http.get("/server_info").text + scripted.log
    assert "open-sesame" not in shown and "private matter" not in shown


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot_or_its_place_in_the_queue(scripted, stream):
    before = scripted.state()["generated_tokens"]
    with unread_request(scripted, **ENDLESS, stream=stream):
        wait_for_load(scripted, 1, 0)
        with unread_request(scripted, **ENDLESS, stream=stream):
            wait_for_load(scripted, 1, 1)
        wait_for_load(scripted, 1, 0)
    scripted.wait_until_idle()
    assert scripted.state()["generated_tokens"] - before < 100_000  # of the 200,000 it asked for


def test_a_full_queue_says_when_to_retry_and_abort_ends_a_named_request(scripted):
    with ExitStack() as stack:
        stream = scripted.client.completions.create(
            model="", prompt="Go on", stream=True, extra_body={"ignore_eos": True, "rid": "mine"}
        )
        stack.enter_context(stream)
        stack.enter_context(unread_request(scripted, **ENDLESS, n=3))
        wait_for_load(scripted, 1, 3)
        refused = scripted.http.post("/v1/completions", json=ENDLESS)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")

        assert scripted.post("/abort_request", rid="mine") == {"aborted": 1}
        assert list(stream)[-1].choices[0].finish_reason == "abort"
        wait_for_load(scripted, 1, 2)
    scripted.wait_until_idle()


def test_a_prompt_that_is_aborted_before_it_is_scored_is_echoed_without_logprobs(scripted):
    body = {"prompt": [5, 6, 7], "echo": True, "logprobs": 1, "rid": "queued"}
    with unread_request(scripted, **ENDLESS), ThreadPoolExecutor() as pool:
        wait_for_load(scripted, 1, 0)
        answer = pool.submit(scripted.post, "/v1/completions", **body)
        wait_for_load(scripted, 1, 1)
        scripted.post("/abort_request", rid="queued")
        [choice] = answer.result()["choices"]
    assert (choice["finish_reason"], choice["logprobs"]["token_logprobs"]) == ("abort", [None] * 3)
    scripted.wait_until_idle()


def test_a_reader_that_dawdles_stalls_nobody_and_holds_only_its_answer(scripted):
    # Each chunk of this stream repeats all the others, so queued chunks would come to 200 MB.
    params = {"ignore_eos": True, "max_new_tokens": 800, "speculative_num_draft_tokens": 0}
    body = {"text": "Go", "sampling_params": params, "return_logprob": True, "top_logprobs_num": 24}
    before, tokens = scripted.process.memory_info().rss, scripted.state()["generated_tokens"]
    with unread_request(scripted, "/generate", **body, stream=True):
        wait_until(lambda: scripted.state()["generated_tokens"] == tokens + 800)
        assert scripted.post("/v1/completions", prompt="A", max_tokens=1)["choices"]
        assert scripted.process.memory_info().rss - before < 40e6


def test_only_the_http_port_listens_and_nothing_is_unpickled(server):
    processes = [server.process, *server.process.children(recursive=True)]
    sockets = [found for process in processes for found in process.net_connections("inet")]
    listening = [tuple(found.laddr) for found in sockets if found.status == "LISTEN"]
    assert listening == [("127.0.0.1", server.http.base_url.port)]
    assert Path(server.scheduler.cmdline()[-1]).stat().st_mode & 0o777 == 0o700
    for source in Path(samewise.__file__).parent.rglob("*.py"):
        text = source.read_text()
        assert not any(word in text for word in ("import pickle", "recv_pyobj", "_object_list("))


def test_the_front_does_not_load_torch(server):
    server.post("/v1/chat/completions", messages=[{"role": "user", "content": "A"}], regex="🦜")
    assert not any("libtorch" in mapping.path for mapping in server.process.memory_maps())
