import dataclasses
from pathlib import Path

import msgspec
import pytest

from samewise.args import Context, ServerArgs, context, current, publish
from samewise.args.server_args import FIELDS
from samewise.contracts.errors import ConfigError


def test_resolving_leaves_what_the_user_typed_and_fills_a_copy(resolved):
    typed = ServerArgs(model_path="m", page_size=4)
    assert (typed.page_size, typed.dtype) == (4, None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        typed.dtype = "float32"
    args = resolved().args
    still_open = {n for n, f in FIELDS.items() if f.option.automatic and getattr(args, n) is None}
    assert still_open == {"quantization", "tool_call_parser", "reasoning_parser"}


@pytest.mark.parametrize(
    ("name", "typed", "kept"),
    [
        ("dtype", "half", "float16"),
        ("dtype", "auto", None),
        ("speculative_algorithm", "ngram", "NGRAM"),
        ("tool_call_parser", "hermes", "qwen"),
        ("log_level", "WARNING", "warning"),
        ("port", None, 30000),
        ("port", "80", 80),
        ("mem_fraction_static", ".5", 0.5),
        ("mem_fraction_static", 1, 1.0),
        ("chat_template", Path("a.jinja"), "a.jinja"),
        ("json_model_override_args", '{"a": 1}', {"a": 1}),
    ],
)
def test_other_spellings(name, typed, kept):
    assert getattr(ServerArgs(model_path="m", **{name: typed}), name) == kept


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dtype": "int3"}, "--dtype takes one of bfloat16, float16, float32"),
        ({"port": 70000}, "--port must be at most 65535"),
        ({"page_size": 0}, "--page-size must be at least 1"),
        ({"page_size": "big"}, "--page-size takes a whole number, not 'big'"),
        ({"page_size": 1.5}, "--page-size takes a whole number"),
        ({"random_seed": 2**64}, "--random-seed must be at most"),
        ({"random_seed": -1}, "--random-seed must be at least 0"),
        ({"disable_radix_cache": "no"}, "--disable-radix-cache is not valid"),
        ({"mem_fraction_static": float("nan")}, "--mem-fraction-static must be"),
        ({"json_model_override_args": "{"}, "--json-model-override-args is not valid"),
        ({"json_model_override_args": "[]"}, "--json-model-override-args is not valid"),
        ({"api_key": ""}, "--api-key is empty"),
        ({"model_path": None}, "--model-path is required"),
        ({"max_total_token": 5}, "did you mean max_total_tokens"),
        ({"model": "other"}, "model_path is given twice"),
    ],
)
def test_bad_values_are_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        ServerArgs.from_keywords(**{"model_path": "m", **flags})


def test_the_key_is_never_shown(resolved):
    found = resolved(api_key="hunter2")
    assert found.args.api_key == "hunter2"
    assert "hunter2" not in f"{found} {found.shown_args()}"


def test_a_context_survives_the_wire(model, resolved):
    sent = resolved(model("NemotronH", time_step_limit=[0.0, {"__float__": "Infinity"}]), "sm90")
    received = msgspec.msgpack.decode(msgspec.msgpack.encode(sent), type=Context)
    assert received == sent
    assert received.model.config["time_step_limit"] == [0, float("inf")]


def test_a_process_publishes_once(resolved, monkeypatch):
    monkeypatch.setattr(context, "_published", None)
    with pytest.raises(RuntimeError, match="not published"):
        current()
    first = resolved()
    publish(first)
    with pytest.raises(RuntimeError, match="already"):
        publish(resolved(page_size=4))
    assert current() is first
