"""/v1/chat/completions, through OpenAI's client."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel
from transformers import AutoTokenizer

from tests.server.scripted import BEGIN, SCRIPT

HELLO = [{"role": "user", "content": "Hello"}]
DAYS = {
    "properties": {"days": {"$ref": "#/$defs/few"}},
    "required": ["days"],
    "additionalProperties": False,
    "$defs": {"few": {"enum": [1, 2]}},
}
ANY_DAYS = {"type": "object", "properties": {"days": {"type": "integer"}}}
NOTHING = {"type": "object", "additionalProperties": False}


def tools(**schemas):
    return [
        {"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()
    ]


def chat(server, messages=HELLO, **fields):
    """The choice, after checking that the client builds the same one from a stream."""
    request = {"model": "any", "messages": messages, "seed": 3, **fields}
    [whole] = server.client.chat.completions.create(**request).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    [streamed] = state.current_completion_snapshot.choices
    assert summary(streamed) == summary(whole)
    assert streamed.message.role == whole.message.role == "assistant"
    assert streamed.logprobs == whole.logprobs
    ids = [[call.id for call in choice.message.tool_calls or []] for choice in (whole, streamed)]
    assert ids[0] == ids[1] and len(set(ids[0])) == len(ids[0])
    return whole


def summary(choice):
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]
    reasoning = getattr(message, "reasoning_content", "")
    return reasoning, message.content or "", calls, choice.finish_reason


def test_content_parts_and_either_length_field(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    plain = chat(server, max_tokens=5)
    assert plain.message.content and plain.finish_reason == "length"
    assert chat(server, parts, max_completion_tokens=5, user="ada", store=False) == plain


def test_logprob_bytes_spell_the_content(server):
    choice = chat(server, logprobs=True, top_logprobs=3, extra_body={"regex": "🦜 龘"})
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "🦜 龘"
    for entry in entries:
        tops = [top.logprob for top in entry.top_logprobs]
        assert len(tops) == 3 and tops == sorted(tops, reverse=True) and entry.logprob <= tops[0]


def test_a_pydantic_model_comes_back_parsed(server):
    class Wheel(BaseModel):
        size: Literal[26, 28]

    class Bicycle(BaseModel):
        front: Wheel
        red: bool

    reply = server.client.chat.completions.parse(model="", messages=HELLO, response_format=Bicycle)
    assert isinstance(reply.choices[0].message.parsed, Bicycle)
    any_object = chat(server, response_format={"type": "json_object"}, max_tokens=1)
    assert any_object.message.content.startswith("{")


def test_a_named_tool_is_called_once_within_its_schema(server):
    named = {"type": "function", "function": {"name": "weather"}}
    choice = chat(server, tools=tools(weather=DAYS), tool_choice=named)
    assert choice.message.content is None
    assert summary(choice)[2:] in [([("weather", {"days": d})], "tool_calls") for d in (1, 2)]


def test_a_required_call_without_parameters_and_one_cut_short(server):
    fields = {"tools": tools(now=NOTHING), "tool_choice": "required", "parallel_tool_calls": False}
    choice = chat(server, **fields)
    assert choice.message.tool_calls[0].function.arguments == "{}"
    assert summary(chat(server, max_tokens=12, **fields)) == ("", "", [], "length")

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "noon"}
    assert chat(server, [*HELLO, choice.message, result], max_tokens=2).message.content


def test_reasoning_content_and_parallel_calls_are_set_apart(scripted):
    offered = tools(weather=ANY_DAYS, now=NOTHING)
    calls = [("weather", {"days": 30}), ("now", {})]
    expected = ("Rain is likely.", "Let me look.Done.", calls, "tool_calls")
    assert summary(chat(scripted, tools=offered)) == expected
    assert summary(chat(scripted, tools=offered, parallel_tool_calls=False))[2] == calls[:1]
    assert summary(chat(scripted, tools=offered, tool_choice="none"))[2:] == ([], "stop")
    cut = chat(scripted, tools=offered, max_tokens=SCRIPT.index("now>") + 1)
    assert summary(cut) == ("Rain is likely.", "Let me look.", calls[:1], "length")


def test_a_strict_tool_keeps_to_its_schema_when_the_model_chooses_to_call(scripted):
    [tool] = tools(weather=DAYS)
    fields = {"tools": [tool], "parallel_tool_calls": False, "max_tokens": 200}
    assert summary(chat(scripted, **fields))[2] == [("weather", {"days": "30"})]
    tool["function"]["strict"] = True
    assert summary(chat(scripted, **fields)) in [
        ("Rain is likely.", "Let me look.", [("weather", {"days": days})], "tool_calls")
        for days in (1, 2)
    ]


def test_a_stream_is_not_silent_while_a_long_call_is_held_back(scripted):
    long = {"properties": {"text": {"const": "a" * 400}}, "required": ["text"]}
    chunks = scripted.client.chat.completions.create(
        model="",
        messages=HELLO,
        tools=tools(write=long | {"additionalProperties": False}),
        tool_choice={"type": "function", "function": {"name": "write"}},
        stream=True,
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert any(not choice.delta.to_dict() for choice in choices[:-1])
    assert sum(bool(choice.delta.tool_calls) for choice in choices) == 1


def test_a_constraint_lets_the_model_reason_first(scripted):
    choice = chat(scripted, extra_body={"choice": ["yes"]})
    assert summary(choice) == ("Rain is likely.", "yes", [], "stop")
    unthinking = {"choice": ["yes"], "chat_template_kwargs": {"enable_thinking": False}}
    assert summary(chat(scripted, extra_body=unthinking)) == ("", "yes", [], "stop")
    forced = chat(
        scripted, tools=tools(now=NOTHING), tool_choice="required", parallel_tool_calls=False
    )
    assert summary(forced) == ("Rain is likely.", "", [("now", {})], "tool_calls")


def test_a_final_message_can_be_continued(scripted):
    begun = [*HELLO, {"role": "assistant", "content": "Let me "}]
    choice = chat(scripted, begun, max_tokens=1, extra_body={"continue_final_message": True})
    assert choice.message.content == "look."


def test_a_chat_has_one_bos_and_a_plain_prompt_gets_one(scripted, scripted_folder):
    oracle = AutoTokenizer.from_pretrained(scripted_folder)
    expected = oracle.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert expected.count(BEGIN) == 1
    assert scripted.post("/tokenize", messages=HELLO)["tokens"] == expected
    reply = scripted.client.chat.completions.create(model="", messages=HELLO, max_tokens=1)
    assert reply.usage.prompt_tokens == len(expected)
    assert scripted.post("/tokenize", prompt="Hi")["tokens"][0] == BEGIN


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "file"])
def test_media_is_refused_by_name(server, kind):
    content = [{"type": "text", "text": "Look"}, {"type": kind, kind: {"url": "data:,"}}]
    with pytest.raises(openai.BadRequestError, match=f"{kind}.*only text"):
        chat(server, [{"role": "user", "content": content}])
