import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from samewise.args import ServerArgs
from samewise.contracts.errors import ConfigError, RequestError
from samewise.engine.conversation import Conversation
from samewise.engine.detokenizer import Detokenizer
from samewise.engine.tokenizer import Tokenizer
from tests.serving import smol_tokenizer

TURNS = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "add"}}]
HISTORY = [
    {"role": "user", "content": "Sum"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]},
    {"role": "tool", "content": "1"},
    {"role": "tool", "content": "2"},
]


def load(folder, **flags):
    return Tokenizer(ServerArgs(model_path="unused", tokenizer_path=str(folder), **flags))


@pytest.fixture(scope="module")
def byte_level():
    return load(smol_tokenizer())


@pytest.fixture(scope="module")
def sentencepiece_folder(tmp_path_factory):
    """Like Mistral's and Gemma's: marked spaces, and a token for each byte as a last resort."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "▁a", "▁▁", "\ufffd"]
    merges = [("▁", "a"), ("▁", "▁")]
    backend = Backend(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    folder = tmp_path_factory.mktemp("sentencepiece")
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def sentencepiece(sentencepiece_folder):
    return load(sentencepiece_folder)


@pytest.fixture
def render(sentencepiece_folder, tmp_path):
    def render(template, messages, tools=None, tool_format="", **fields):
        (tmp_path / "chat.jinja").write_text(template)
        tokenizer = load(sentencepiece_folder, chat_template=str(tmp_path / "chat.jinja"))
        return Conversation(messages=messages, **fields).render(tokenizer, tools, tool_format)

    return render


def piece_by_piece(tokenizer, tokens, hidden=frozenset()):
    detokenizer = Detokenizer(tokenizer.token_bytes, hidden)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


def test_text_is_split_as_tokenizer_json_says(byte_level):
    text = "Steps:\n\n1. Add ½ cup\n    2. Wait<|im_end|>"  # GPT2Tokenizer splits this otherwise
    oracle = Backend.from_file(f"{smol_tokenizer()}/tokenizer.json")
    assert byte_level.encode(text) == oracle.encode(text).ids


def test_a_checkpoint_without_tokenizer_json_is_read_from_its_vocabulary(byte_level, tmp_path):
    for name in ("tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copy(f"{smol_tokenizer()}/{name}", tmp_path)
    assert load(tmp_path).encode("Hello there") == byte_level.encode("Hello there")


@given(st.lists(st.integers(0, 300) | st.integers(0, 50000), max_size=20), st.booleans())
def test_any_tokens_decode_as_the_library_decodes_them(byte_level, tokens, skip_special):
    hidden = byte_level.special_ids if skip_special else frozenset()
    assert piece_by_piece(byte_level, tokens, hidden) == byte_level.decode(tokens, skip_special)


@given(st.text(" a\n🦜龘é\ufffd", max_size=20))
def test_marked_spaces_and_byte_tokens_round_trip(sentencepiece, text):
    assert piece_by_piece(sentencepiece, sentencepiece.encode(text)) == text


def test_a_template_cannot_leave_the_sandbox(render):
    with pytest.raises(RequestError, match="unsafe"):
        render("{{ messages.__class__.__mro__ }}", HISTORY[:1])


def test_a_request_sets_variables_but_not_the_template(render):
    assert render("{{ mood }}", HISTORY[:1], chat_template_kwargs={"mood": "glad"}) == "glad"
    with pytest.raises(RequestError, match="cannot set chat_template"):
        render(TURNS, HISTORY[:1], chat_template_kwargs={"chat_template": "mine"})


def test_a_template_that_knows_tools_gets_arguments_as_objects(render):
    template = "{{ tools[0].function.name }} {{ messages[1].tool_calls[0].function.arguments.a }}"
    assert render(template, HISTORY, TOOLS) == "add 1"


def test_tools_are_written_out_for_a_template_that_would_drop_them(render):
    prompt = render(TURNS, HISTORY, TOOLS)
    assert prompt.startswith('[user:You can call these functions:\n{"name": "add"}')
    assert prompt.endswith(
        'Sum][assistant:<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>]'
        "[user:<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>]"
    )


def test_lfm2_sees_its_earlier_calls_in_its_own_format(render):
    prompt = render("{{ tools }}" + TURNS, HISTORY, TOOLS, "lfm2")
    assert "[assistant:<|tool_call_start|>[add(a=1)]<|tool_call_end|>][tool:1]" in prompt


def test_what_is_missing_is_named_with_its_remedy(sentencepiece, sentencepiece_folder, tmp_path):
    with pytest.raises(ConfigError, match="--skip-tokenizer-init"):
        load(tmp_path)
    with pytest.raises(ConfigError, match="--chat-template"):
        load(sentencepiece_folder, chat_template=str(tmp_path / "absent.jinja"))
    with pytest.raises(RequestError, match="--chat-template"):
        Conversation(messages=HISTORY).render(sentencepiece)
