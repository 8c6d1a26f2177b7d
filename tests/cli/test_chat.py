from click.testing import CliRunner

from samewise.cli import main
from tests.serving import SMOL


def test_a_conversation_remembers_until_it_is_cleared_and_survives_an_error():
    question = "What is my name?"
    lines = [question, "/clear", "My name is Ada.", "word " * 300, question, "/clear", question]
    flags = ["--temperature=0", "--max-new-tokens=10", "--context-length=256"]
    result = CliRunner().invoke(main, ["chat", f"--model={SMOL}", *flags], "\n".join(lines))
    assert result.exit_code == 0, result.output
    first, _, remembering, cleared = result.stdout.splitlines()
    assert first == cleared != remembering
    assert "256 tokens" in result.stderr
