"""`samewise eval quality`, against the same figures computed with transformers."""

import json

import pytest
import torch
from click.testing import CliRunner
from tokenizers import Tokenizer

from samewise.cli import main
from tests import published
from tests.checkpoints import tiny_checkpoint, transformers_logprobs

TEXT = " ".join(f"{number} squared is {number**2}." for number in range(50))


def evaluate(tmp_path, folder, *flags, text=TEXT.encode()):  # noqa: B008 (a constant)
    (tmp_path / "text").write_bytes(text)
    files = "--text", tmp_path / "text", "--json", tmp_path / "report", "--model", folder
    sizes = "--chunk-tokens", 300, "--dtype", "float32", "--threads", 1
    return CliRunner().invoke(main, ["eval", "quality", *map(str, (*files, *sizes, *flags))])


def test_the_figures_are_those_of_the_decoded_model(tmp_path):
    published.mxfp4(tmp_path)
    baseline = tiny_checkpoint("gpt_oss", hidden_size=96, intermediate_size=128)
    result = evaluate(
        tmp_path, tmp_path / "encoded", "--baseline-model", baseline, "--max-chunks", 2
    )
    assert result.exit_code == 0, result.output

    tokens = Tokenizer.from_file(str(baseline / "tokenizer.json")).encode(TEXT).ids
    chunks = tokens[:300], tokens[300:600]
    theirs, ours = (
        torch.cat([transformers_logprobs(folder, chunk)[150:-1] for chunk in chunks])
        for folder in (baseline, tmp_path / "decoded")
    )
    targets = torch.tensor([token for chunk in chunks for token in chunk[151:]])
    kl = torch.kl_div(ours, theirs, log_target=True).sum(1)
    expected = {
        "tokens": 298,
        "mean_kl": kl.mean(),
        "mean_kl_error": kl.std() / 298**0.5,
        "p99_kl": kl.quantile(0.99),
        "top1_agreement": (ours.argmax(1) == theirs.argmax(1)).float().mean(),
        "perplexity": torch.nn.functional.nll_loss(ours, targets).exp(),
        "baseline_perplexity": torch.nn.functional.nll_loss(theirs, targets).exp(),
    }
    report = json.loads((tmp_path / "report").read_text())
    assert report == pytest.approx({name: float(x) for name, x in expected.items()}, rel=1e-3)
    assert f"{report['mean_kl']:.5f}" in result.output


@pytest.mark.parametrize("flags", [("--quantization", "int8"), ("--kv-cache-dtype", "fp8_e4m3")])
def test_the_baseline_drops_the_low_precision_flags(tmp_path, flags):
    assert evaluate(tmp_path, tiny_checkpoint("qwen3_5"), *flags).exit_code == 0
    assert 1e-6 < json.loads((tmp_path / "report").read_text())["mean_kl"] < 0.02


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ((), TEXT.encode(), "nothing to compare"),
        (("--quantization", "none"), TEXT.encode(), "nothing to compare"),
        (("--quantization", "int8"), b"short", "5 tokens, fewer than one chunk of 300"),
        (("--quantization", "int8"), b"\xff\xfe", "is not UTF-8"),
        (("--quantization", "int8", "--context-length", 128), b"", "exceeds the context of 128"),
    ],
)
def test_bad_input_is_refused(tmp_path, flags, text, message):
    result = evaluate(tmp_path, tiny_checkpoint("llama"), *flags, text=text)
    assert result.exit_code != 0
    assert message in result.output
