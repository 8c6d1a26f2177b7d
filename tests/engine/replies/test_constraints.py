"""Which replies a grammar lets through, asked of llguidance token by token."""

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer as Backend

from samewise.args import ServerArgs
from samewise.engine.replies import FREE_TEXT, REASONING_FORMATS, reply_grammar
from samewise.engine.tokenizer import Tokenizer
from tests.serving import smol_tokenizer

SCHEMAS = {
    "weather": {"properties": {"days": {"enum": [1, 2]}}, "required": ["days"]},
    "now": {"type": "object", "properties": {}},
}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


GOOD, BAD = call("weather", '{"days": 2}'), call("weather", '{"days": 3}')


@pytest.fixture(scope="module", params=["markers are tokens", "markers are text"])
def allows(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    backend = Backend.from_file(f"{smol_tokenizer()}/tokenizer.json")
    if request.param == "markers are tokens":
        backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(ServerArgs(model_path="unused", tokenizer_path=str(folder)))
    vocabulary = LLTokenizer(backend.to_str(), eos_token=2)

    def allows(*pieces, answer=FREE_TEXT, parallel=True, stage="start"):
        grammar = reply_grammar(
            answer=answer,
            schemas=SCHEMAS,
            parallel=parallel,
            reasoning=REASONING_FORMATS["qwen3"],
            stage=stage,
            split_markup=tokenizer.split_markup,
        )
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        for token in (token for piece in pieces for token in tokenizer.encode(piece)):
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return matcher.is_accepting()

    return allows


@pytest.mark.parametrize(
    ("stage", "thought"),
    [("start", ""), ("start", "<think>Hm.</think>\n\n"), ("reasoning", "Hm.</think>")],
)
def test_free_text_may_surround_calls_that_keep_to_their_schemas(allows, stage, thought):
    for reply in ("", "No call, a < b 🦜", GOOD, f"Let me look.\n{GOOD}\n{GOOD} Done."):
        assert allows(thought + reply, stage=stage)
    for reply in (BAD, f"{GOOD} And {BAD}", call("unknown", "{}"), "<tool_call>"):
        assert not allows(thought + reply, stage=stage)


def test_a_marker_that_is_spelled_out_is_no_way_round_the_schema(allows):
    assert allows("<tool", GOOD.removeprefix("<tool"))
    assert not allows("<tool", BAD.removeprefix("<tool"))


@pytest.mark.parametrize("answer", [FREE_TEXT, None])
def test_a_second_call_needs_parallel_calls(allows, answer):
    assert allows(f"{GOOD}\n{GOOD}", answer=answer)
    assert allows(GOOD, answer=answer, parallel=False)
    assert not allows(f"{GOOD}\n{GOOD}", answer=answer, parallel=False)
    assert allows("Hello", answer=answer, parallel=False) == (answer == FREE_TEXT)


def test_a_function_without_parameters_gets_no_arguments(allows):
    assert allows(call("now", "{}"), answer=None)
    assert not allows(call("now", '{"a": 1}'), answer=None)
