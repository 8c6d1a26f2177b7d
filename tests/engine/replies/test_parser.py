"""Each family's markup, whole and split at every place."""

# ruff: noqa: RUF001

import json
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from samewise.args.parsers import ReasoningParser, ToolCallParser
from samewise.engine.replies import REASONING_FORMATS, TOOL_FORMATS, ReplyParser

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "flags": {"type": "array"}}
TOOLS = [
    {"function": {"name": "weather", "parameters": {"properties": PROPERTIES}}},
    {"function": {"name": "now"}},
]
ARGUMENTS = {"city": "007", "days": 3, "flags": [True, "é}"]}
CALLS = [("weather", ARGUMENTS), ("now", {})]
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
WEATHER = f'{{"name": "weather", "arguments": {JSON}}}'
NOW = '{"name": "now", "arguments": {}}'


def each_argument(pattern):
    values = {"city": "007", "days": "3", "flags": '[true, "é}"]'}
    return "".join(pattern.format(*pair) for pair in values.items())


def deepseek(*calls):
    blocks = "".join(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>" for call in calls)
    return f"<｜tool▁calls▁begin｜>{blocks}<｜tool▁calls▁end｜>"


MARKUP = [
    ("qwen", f"<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>"),
    ("qwen", f'<tool_call>[{WEATHER}, {{"name": "now"}}]</tool_call>'),
    ("nemotron", f"<TOOLCALL>[{WEATHER}, {NOW}]</TOOLCALL>"),
    ("llama3", f'{{"name": "weather", "parameters": {JSON}}}; {NOW}'),
    ("llama3", f"<|python_tag|>{WEATHER}; {NOW}"),
    ("mistral", f"[TOOL_CALLS] [{WEATHER}, {NOW}]"),
    ("mistral", f"[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]now[CALL_ID]a1[ARGS]{{}}"),
    (
        "lfm2",
        "<|tool_call_start|>[weather(city='007', days=3, flags=[true, 'é}']), now()]"
        "<|tool_call_end|>",
    ),
    (
        "qwen3_coder",
        "<tool_call>\n<function=weather>\n"
        + each_argument("<parameter={}>\n{}\n</parameter>\n")
        + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    (
        "glm",
        "<tool_call>weather\n"
        + each_argument("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call>\n<tool_call>now</tool_call>",
    ),
    (
        "minimax-m2",
        '<minimax:tool_call>\n<invoke name="weather">\n'
        + each_argument('<parameter name="{}">{}</parameter>\n')
        + '</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    ("deepseekv3", deepseek(f"weather<｜tool▁sep｜>{JSON}", "now<｜tool▁sep｜>{}")),
    (
        "deepseekv3",
        deepseek(
            f"function<｜tool▁sep｜>weather\n```json\n{JSON}\n```",
            "function<｜tool▁sep｜>now\n```json\n{}\n```",
        ),
    ),
    (
        "gemma4",
        '<|tool_call>call:weather{city:<|"|>007<|"|>,days:3,flags:[true,<|"|>é}<|"|>]}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
    ),
    (
        "gpt-oss",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}<|call|>"
        " to=functions.now<|channel|>commentary json<|message|>{}",
    ),
]


# A cut just here cannot be told from one in ordinary text.
AMBIGUOUS_ENDINGS = {text[:n] for text in ("<", "[", '{"name"', "to=functions") for n in range(13)}


def parse(pieces, tools=None, reasoning=None, stage="start", cut=False):
    parser = ReplyParser(REASONING_FORMATS.get(reasoning), stage, TOOL_FORMATS.get(tools), TOOLS)
    parts = [*map(parser.feed, pieces), parser.finish("", cut)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


def at_every_split(text, **settings):
    whole = parse([text], **settings)
    assert parse(list(text), **settings) == whole
    for place in range(len(text)):
        assert parse([text[:place], text[place:]], **settings) == whole
    return whole


def test_every_name_that_the_flags_take_has_a_tested_format():
    assert {*get_args(ToolCallParser)} - {"none"} == {*TOOL_FORMATS} == {n for n, _ in MARKUP}
    assert {*get_args(ReasoningParser)} - {"none"} == {*REASONING_FORMATS}


@pytest.mark.parametrize(("name", "markup"), MARKUP, ids=[name for name, _ in MARKUP])
def test_calls_are_the_same_at_every_split(name, markup):
    text = f"<think>\nHm.\n</think>\n\nLet me look.\n\n{markup}"
    assert at_every_split(text, tools=name, reasoning="qwen3") == ("Hm.", "Let me look.", CALLS)


@pytest.mark.parametrize(("name", "markup"), MARKUP, ids=[name for name, _ in MARKUP])
def test_a_call_that_is_cut_off_leaks_no_markup_and_no_partial_arguments(name, markup):
    for length in range(len(markup)):
        _, content, calls = parse(["Wait." + markup[:length]], tools=name, cut=True)
        assert calls == CALLS[: len(calls)]
        assert "".join(content.split())[5:] in AMBIGUOUS_ENDINGS


@pytest.mark.parametrize(
    ("name", "stage", "text"),
    [
        ("qwen3", "start", "\n<think>\nHm.\n</think>\n\nYes."),
        ("qwen3", "reasoning", "Hm.\n</think>\n\nYes."),
        ("mistral", "start", "[THINK]Hm.[/THINK]Yes."),
        ("gemma4", "start", "<|channel>thought\nHm.\n<channel|>Yes."),
        (
            "gpt-oss",
            "start",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>final<|message|>Yes.",
        ),
    ],
)
def test_reasoning_is_set_apart(name, stage, text):
    assert at_every_split(text, reasoning=name, stage=stage) == ("Hm.", "Yes.", [])


@pytest.mark.parametrize(
    ("prompt", "stage"),
    [("assistant\n", "start"), ("<think>\n", "reasoning"), ("<think>\n\n</think>\n\n", "answer")],
)
def test_the_prompt_may_have_opened_or_closed_the_reasoning(prompt, stage):
    assert REASONING_FORMATS["qwen3"].stage_after(prompt) == stage


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", " Write <think> or <tool, then a < b \n"),
        ("qwen", "<tool_call>{broken</tool_call>"),
        ("qwen", '<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("llama3", '{"name": "Ada", "age": 36}'),
        ("lfm2", "<|tool_call_start|>[now(a=open('x'))]<|tool_call_end|>"),
    ],
)
def test_what_is_no_call_stays_content(name, text):
    assert at_every_split(text, tools=name, reasoning="qwen3") == ("", text, [])


def test_a_value_takes_its_type_from_a_schema_that_is_referred_to():
    class Place(BaseModel):
        city: str

    class Trip(BaseModel):
        start: Place
        end: Place | None

    tools = [{"function": {"name": "go", "parameters": Trip.model_json_schema()}}]
    values = (f'<parameter={key}>\n{{"city": "Rome"}}\n</parameter>' for key in ("start", "end"))
    text = f"<tool_call><function=go>{''.join(values)}</function></tool_call>"
    [call] = ReplyParser(None, "answer", TOOL_FORMATS["qwen3_coder"], tools).feed(text).calls
    assert Trip.model_validate_json(call.arguments).end == Place(city="Rome")


def test_a_closing_marker_inside_a_string_is_data():
    text = '<tool_call>{"name": "now", "arguments": {"a": "</tool_call>"}}</tool_call>'
    assert at_every_split(text, tools="qwen") == ("", "", [("now", {"a": "</tool_call>"})])


@pytest.mark.parametrize("name", TOOL_FORMATS)
@given(data=st.data(), cut=st.booleans())
def test_any_jumble_of_markup_parses_the_same_however_it_is_split(name, data, cut):
    reasoning = name if name in REASONING_FORMATS else "qwen3"
    calls, thought = TOOL_FORMATS[name], REASONING_FORMATS[reasoning]
    markers = [*calls.opens, calls.close or "", thought.open, thought.close, *thought.framing]
    words = st.sampled_from([*markers, NOW, "now", "{}", " ", "\n", "<", "x", "[1]"])
    text = "".join(data.draw(st.lists(words, max_size=8)))
    settings = {"tools": name, "reasoning": reasoning, "cut": cut}
    assert parse(list(text), **settings) == parse([text], **settings)
