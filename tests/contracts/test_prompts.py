import pytest

from samewise.contracts.errors import ConfigError
from samewise.contracts.prompts import Prompt, read_prompts


def test_the_three_shapes_in_a_file_saved_on_windows(tmp_path):
    lines = [
        '{"question": "2+2?", "answer": "#### 4"}',
        "",
        '{"task_id": "HumanEval/0", "prompt": "def é():\u2028"}',
        '{"question_id": 81, "turns": ["one", "two"]}',
    ]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    prompts = read_prompts(path)
    assert prompts == [
        Prompt(("2+2?",), "#### 4"),
        Prompt(("def é():\u2028",)),
        Prompt(("one", "two")),
    ]
    assert read_prompts(path, limit=2) == prompts[:2]
    assert [message["content"] for message in prompts[2].messages(("uno",))] == [
        "one",
        "uno",
        "two",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'\n{"prompt": "a"}\n{', "line 3 is not JSON"),
        (b'{"turns": []}', 'line 1 needs a "question"'),
        (b"\n", "holds no prompts"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_prompts(tmp_path / "bad")
