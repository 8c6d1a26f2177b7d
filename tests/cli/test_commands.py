import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from samewise.args.server_args import FIELDS
from samewise.cli import main, reference
from tests.checkpoints import tiny_checkpoint

EVERY_HELP = """
import sys
from samewise.args import ServerArgs
from samewise.cli import main
from samewise.contracts.platform import detect_platform

for group in ([], ["eval"]):
    main([*group, "--help"], standalone_mode=False)
print(*sys.modules)
detect_platform()
assert "torch" not in sys.modules
"""


def config(*flags):
    return CliRunner().invoke(main, ["config", "--model", str(tiny_checkpoint("llama")), *flags])


def test_help_imports_nothing_heavy():
    output = subprocess.check_output([sys.executable, "-c", EVERY_HELP], text=True)
    *text, modules = output.splitlines()
    commands = "serve chat batch config bench train-draft eval acceptance determinism quality"
    assert {line.split()[0] for line in text if line.strip()} >= set(commands.split())
    heavy = {"torch", "transformers", "numpy", "numba", "fastapi", "pydantic", "huggingface_hub"}
    assert not heavy & set(modules.split())


def test_config_gives_each_value_with_its_source():
    flags = ["--assume-platform=cpu", "--json", "--tp", "2", "--no-disable-overlap-schedule"]
    entries = json.loads(config(*flags, "--api-key=hunter2").stdout)
    assert entries.keys() == FIELDS.keys()
    assert entries["attention_backend"] == {"value": "cpu", "source": "capable_backend"}
    assert entries["tp_size"] == {"value": 2, "source": "user"}
    assert entries["disable_overlap_schedule"] == {"value": False, "source": "user"}
    assert entries["port"] == {"value": 30000, "source": "default"}
    assert entries["api_key"]["value"] == "***"


def test_auto_leaves_a_number_to_its_rule():
    entries = json.loads(config("--page-size=auto", "--json").stdout)
    assert entries["page_size"] == {"value": 16, "source": "default_page"}


def test_the_key_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("SAMEWISE_API_KEY", "hunter2")
    assert json.loads(config("--json").stdout)["api_key"]["source"] == "user"


def test_config_says_when_determinism_is_off():
    assert "Determinism is off" not in config("--assume-platform=sm90").stdout
    assert "Determinism is off" in config("--attention-backend=reference").stdout


def test_config_shows_the_quantization_plan():
    flags = ["--quantization=int8", "--quantization-rules=lm_head=none"]
    plan = json.loads(config(*flags, "--json").stdout)["quantization_plan"]["value"]
    assert plan["bytes"] == sum(row["bytes"] for row in plan["modules"]) > 0
    assert "model.layers.*.mlp.down_proj" in config(*flags).stdout


@pytest.mark.parametrize("flag", ["--tp-size=4", "--dtype=int3", "--assume-platform=tpu"])
def test_an_error_is_one_message_and_a_failing_status(flag):
    result = config(flag)
    assert (result.exit_code, result.stdout) == (1, "")
    [message] = result.stderr.splitlines()
    assert flag.partition("=")[0] in message


def test_the_reference_page_is_up_to_date():
    page = Path(__file__).parents[2] / "docs" / "arguments.md"
    assert page.read_text() == reference.render(), "run `make docs`"
