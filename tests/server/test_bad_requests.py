"""Nothing that a client sends gets a 5xx, or harms another request."""

import json
import re
from functools import reduce

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from samewise.engine import limits

JSON = {"Content-Type": "application/json"}
HELLO = [{"role": "user", "content": "Hello"}]
DEEP = reduce(lambda inner, _: {"items": inner}, range(limits.SCHEMA_DEPTH), {})
# Enough to overflow llguidance's stack.
CHAIN = {"$ref": "#/0", "3000": {}} | {
    str(i): {"items": {"$ref": f"#/{i + 1}"}} for i in range(3000)
}
BAD_ANYWHERE = [
    ({"logit_bias": {"60000": 1}}, "logit_bias"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"logit_bias": {"5": 1e300}}, "logit_bias"),
    ({"logit_bias": dict.fromkeys(range(5000), 1)}, f"logit_bias: .*{limits.LOGIT_BIASES}"),
    (dict.fromkeys(map(str, range(300)), 1), f"{limits.FIELDS} fields"),
    ({"stop_token_ids": [2**70]}, "stop_token_ids"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": float("inf")}, "temperature"),
    ({"temperature": -1}, "temperature"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"seed": 2**64}, "seed"),
    ({"n": limits.CHOICES + 1}, f"n: .*{limits.CHOICES}"),
    ({"stop": ["a"] * (limits.STOPS + 1)}, f"stop: .*{limits.STOPS}"),
    ({"stop": "a" * (limits.STOP_LENGTH + 1)}, f"stop: .*{limits.STOP_LENGTH}"),
    ({"min_new_tokens": 9, "max_new_tokens": 8}, "min_new_tokens"),
    ({"json_schema": {"type": "banana"}}, "banana"),
    ({"json_schema": {"$ref": "#"}}, "json_schema|grammar"),
    ({"json_schema": {"type": "string", "pattern": "("}}, "unclosed group"),
    ({"json_schema": DEEP}, f"{limits.SCHEMA_DEPTH} levels"),
    ({"json_schema": {"title": "a" * limits.GRAMMAR_LENGTH}}, "longer than"),
    ({"json_schema": CHAIN}, "nest too deeply"),
    ({"json_schema": {"title": "a" * 4000, "type": "banana"}}, "banana"),
    ({"json_schema": "{"}, "json_schema"),
    ({"regex": "("}, "regex"),
    ({"ebnf": "no grammar"}, "ebnf"),
    ({"ebnf": "start: <|no_such_token|>"}, "no_such_token"),
    ({"regex": "a", "choice": ["a"]}, "only one of regex and choice"),
    ({"best_of": 3}, "best_of is not supported"),
    ({"typical_p": 0.5}, "typical_p is not supported"),
    ({"cache_salt": "\ud800"}, "JSON"),
]
BAD_COMPLETIONS = [
    ({"prompt": ""}, "empty"),
    ({"prompt": [""]}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": None}, "prompt"),
    ({"prompt": [5, 60000]}, "token ids"),
    ({"prompt": [5] * 256}, "256 tokens.*256 tokens"),
    ({"prompt": [5] * 300}, "300 tokens.*256 tokens"),
    ({"prompt": [5] * 255, "max_tokens": 2}, "255 tokens.*2 more.*256 tokens"),
    ({"prompt": "word " * 10**6}, "5000000 characters.*256 tokens"),
    ({"prompt": ["a"] * 17, "n": 128}, "prompts times n"),
    ({"prompt": ["a"] * 16, "n": 128, "logprobs": 64, "ignore_eos": True}, "logprobs; the limit"),
    ({"prompt": ["a"] * 16, "n": 128, "regex": "a" * 40000}, "grammar length times"),
    ({"logprobs": 60000}, "logprobs"),
    ({"suffix": "end"}, "suffix is not supported"),
]
BAD_CHATS = [
    ({"top_logprobs": 60000, "logprobs": True}, "top_logprobs"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "king", "content": "Hello"}]}, "role"),
    ({"messages": [{"role": "user", "content": "word " * 300}]}, "256 tokens"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"response_format": {"type": "json_schema"}}, "json_schema"),
    ({"chat_template_kwargs": {"messages": 1, "tokenize": True}}, "tokenize"),
]


def refusal(server, path, body, pattern):
    response = server.http.post(path, content=json.dumps(body), headers=JSON)
    assert response.status_code == 400, (body, response.text)
    error = response.json()["error"]
    assert error["type"] == "invalid_request_error"
    assert re.search(pattern, error["message"])


@pytest.mark.parametrize("stream", [False, True])
def test_bad_requests_get_a_400_that_says_why_and_harm_no_stream(server, stream):
    good = {"model": "", "prompt": "Once", "seed": 1, "max_tokens": 100, "n": 2}
    alone = server.client.completions.create(**good).choices[0].text
    beside = server.client.completions.create(**good, stream=True)
    for fields, pattern in BAD_ANYWHERE + BAD_COMPLETIONS:
        refusal(server, "/v1/completions", {"prompt": "Hi", "stream": stream, **fields}, pattern)
    for fields, pattern in BAD_ANYWHERE + BAD_CHATS:
        body = {"messages": HELLO, "stream": stream, **fields}
        refusal(server, "/v1/chat/completions", body, pattern)
    for fields, pattern in BAD_ANYWHERE:
        body = {"text": "Hi", "stream": stream, "sampling_params": fields}
        refusal(server, "/generate", body, pattern)
    body = {"text": ["a"] * 17, "stream": stream, "sampling_params": {"n": 128}}
    refusal(server, "/generate", body, "prompts times n")
    assert "".join(c.choices[0].text for c in beside if c.choices[0].index == 0) == alone


def test_what_just_fits_is_answered_and_trimming_is_on_request(server):
    def usage(**body):
        counts = server.post("/v1/completions", ignore_eos=True, **body)["usage"]
        return counts["prompt_tokens"], counts["completion_tokens"]

    assert usage(prompt=[5] * 255) == (255, 1)
    assert usage(prompt=[5] * 256, max_tokens=0, echo=True, logprobs=0) == (256, 0)
    assert usage(prompt="word " * 10**6, truncate_prompt_tokens=250, best_of=1) == (250, 6)
    lone_turn = [{"role": "assistant", "content": "Hello"}]
    assert server.post("/v1/chat/completions", messages=lone_turn, max_tokens=1)["choices"]


def test_an_unimplemented_field_passes_only_if_it_asks_for_nothing(server):
    bodies = {
        "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 1}, "no_logs": True},
        "/v1/completions": {"prompt": "Hi", "max_tokens": 1, "user": "ada", "unheard_of": None},
    }
    for path, body in bodies.items():
        server.post(path, **body, return_hidden_states=False)
        refusal(server, path, body | {"return_hidden_states": True}, "return_hidden_states")


@pytest.mark.parametrize(
    ("status", "content", "headers"),
    [
        (400, b"{", JSON),
        (400, b"", JSON),
        (400, b"[]", JSON),
        (400, b'{"prompt": "\xff"}', JSON),
        (400, b"[" * 10**5, JSON),
        (415, b'{"prompt": "Hi"}', {"Content-Type": "text/plain"}),
        (413, lambda: b" " * (limits.BODY_BYTES + 1), JSON),
        (413, lambda: iter([b" " * 2**20] * 17), JSON),  # with no length announced
    ],
    ids=range(8),
)
def test_a_body_that_is_not_reasonable_json_is_refused(server, status, content, headers):
    content = content() if callable(content) else content
    response = server.http.post("/v1/completions", content=content, headers=headers)
    assert (response.status_code, list(response.json())) == (status, ["error"])


def test_a_body_saved_with_a_byte_order_mark_is_read(server):
    content = json.dumps({"prompt": "Hi"}).encode("utf-8-sig")
    response = server.http.post("/tokenize", content=content, headers=JSON)
    assert response.json() == server.post("/tokenize", prompt="Hi")


@pytest.mark.parametrize("mode", list(GenerationMode))
def test_schemathesis_finds_no_server_error(server, mode):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    for found in schema.include(method="POST").get_all_operations():
        operation = found.ok()
        if not operation.body:
            continue

        @given(operation.as_strategy(generation_mode=mode))
        @settings(max_examples=12, suppress_health_check=list(HealthCheck))
        def check(case):
            case.call_and_validate(checks=[not_a_server_error], timeout=120)

        check()
