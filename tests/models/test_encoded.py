"""Published low-precision checkpoints, against what their own libraries read from them."""

import json
from functools import cache, partial

import pytest
import torch

from samewise.args import ServerArgs, resolve
from samewise.contracts.errors import ConfigError
from samewise.contracts.published import read_published
from samewise.models import list_modules
from samewise.models.encoded import EncodedFiles
from samewise.models.modules import Stored
from samewise.models.precision import Precision
from samewise.models.tensors import Checkpoint
from samewise.ops import encoding
from tests import published
from tests.checkpoints import transformers_scores
from tests.harness import Rig
from tests.models.test_precision import served_error
from tests.models.test_sharding import TOKENS, run_ranks
from tests.published import read_tensors

SPARSE = published.BLOCKY | {"moe_intermediate_size": 192}
LATENT = {
    "hidden_size": 160,
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    "v_head_dim": 32,
}
BUILDERS = {
    "fp8-experts": partial(published.block_fp8, family="qwen3_moe", **SPARSE),
    "fp8-stacks": partial(published.block_fp8, family="qwen3_moe", published_names=False, **SPARSE),
    "fp8-latent": partial(published.block_fp8, family="deepseek_v3", **LATENT),
    "mxfp4": published.mxfp4,
    "w8a8_int8": partial(published.compressed_tensors, preset="W8A8"),
    "w8a8_fp8": partial(published.compressed_tensors, preset="FP8_DYNAMIC"),
    "w4a16": partial(published.compressed_tensors, preset="W4A16"),
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @cache
    def folders(name):
        root = tmp_path_factory.mktemp(name)
        BUILDERS[name](root)
        return root / "encoded", root / "decoded"

    return folders


def start(folder, **flags):
    return Rig(folder, threads=1, max_total_tokens=64, max_running_requests=1, **flags)


@pytest.mark.parametrize("name", BUILDERS)
def test_matrices_decode_exactly_as_in_their_library(build, name):
    encoded, decoded = build(name)
    files = EncodedFiles(read_published(json.loads((encoded / "config.json").read_text())))
    tensors, compared = Checkpoint(encoded), 0
    for key, expected in read_tensors(decoded).items():
        expected = expected.mT if name == "mxfp4" and expected.ndim == 3 else expected
        if files.holds(tensors, stored := Stored(key, tuple(expected.shape))):
            index = *[1] * (expected.ndim - 2), slice(3, None), slice(None)
            assert torch.equal(encoding.decode(files.read(tensors, stored, index)), expected[index])
            compared += 1
    assert compared >= 4


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", BUILDERS)
def test_with_exact_inputs_the_model_is_the_decoded_one(build, monkeypatch, name, ranks):
    encoded, decoded = build(name)
    monkeypatch.setattr(encoding, "round_activations", lambda x, scheme: x)
    expected = transformers_scores(decoded, TOKENS)
    assert run_ranks(encoded, ranks)[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("w4a16", 0, 1e-4), ("mxfp4", 0, 1e-4), ("w8a8_int8", 1e-3, 0.05), ("fp8-experts", 1e-3, 0.2)],
)
def test_inputs_are_rounded_only_if_the_checkpoint_asks(build, name, low, high):
    encoded, decoded = build(name)
    assert low <= served_error(start(encoded), decoded) < high


def test_rules_convert_published_modules(build):
    encoded, decoded = build("w8a8_int8")
    logprobs, _ = run_ranks(encoded, 2, quantization_rules="*=none")
    assert logprobs == pytest.approx(transformers_scores(decoded, TOKENS), abs=1e-3)


@pytest.mark.parametrize("name", ["w4a16", "mxfp4", "fp8-stacks"])
def test_the_plan_names_the_modules_that_the_files_hold_encoded(build, name):
    encoded, _ = build(name)
    context = resolve(ServerArgs(model_path=str(encoded)))
    assert context.args.quantization == name.split("-")[0]
    assert context.sources["quantization"] != "user"
    plan = Precision(context, list_modules(context.model))
    scales = [key for key in read_tensors(encoded) if "_scale" in key]
    in_files = {key.split("_scale")[0].removesuffix(".weight") for key in scales}
    assert {module.name for module, scheme in plan.schemes.items() if scheme} == in_files


def test_another_scheme_cannot_be_asked_of_a_quantized_checkpoint(build):
    folder = str(build("w4a16")[0])
    resolve(ServerArgs(model_path=folder, quantization="compressed-tensors"))
    with pytest.raises(ConfigError, match="quantized already, as w4a16"):
        resolve(ServerArgs(model_path=folder, quantization="int8"))


def test_codes_without_a_quantization_config_are_refused(build):
    with pytest.raises(ConfigError, match="no quantization_config"):
        start(build("w8a8_int8")[0], json_model_override_args='{"quantization_config": null}')


@pytest.mark.parametrize("expert", [0, 4])
def test_one_plain_expert_among_encoded_ones_needs_a_rule(build, tmp_path, expert):
    encoded, decoded = build("fp8-experts")
    name, tensors = f"model.layers.1.mlp.experts.{expert}.down_proj.weight", read_tensors(encoded)
    tensors[name] = read_tensors(decoded)[name]
    del tensors[f"{name}_scale_inv"]
    folder = published.save_copy(encoded, tmp_path / "mixed", tensors)
    with pytest.raises(ConfigError, match=r"model.layers.1.mlp.experts.down_proj=int8"):
        run_ranks(folder, 1)
    rule = {"quantization_rules": "model.layers.1.mlp.experts.down_proj=int8"}
    assert run_ranks(folder, 1, **rule)[0] == run_ranks(encoded, 1, **rule)[0]


def test_a_share_that_splits_a_block_too_finely_is_refused(build):
    encoded, _ = build("mxfp4")
    files = EncodedFiles(read_published({"quantization_config": {"quant_method": "mxfp4"}}))
    stored = Stored("model.layers.0.mlp.experts.down_proj", (7, 96, 128))
    with pytest.raises(ConfigError, match=r"--tp-size leaves 48 input channels of .*down_proj"):
        files.read(Checkpoint(encoded), stored, (0, slice(None), slice(0, 48)))
