import json
import socket
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download
from msgspec.structs import replace

from samewise.args import ServerArgs, resolve
from samewise.contracts.errors import ConfigError
from samewise.contracts.platform import GIB, assume_platform
from tests.serving import SMOL


def test_a_hub_model_downloads_only_what_is_needed_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    args = ServerArgs(model_path=SMOL)
    first = resolve(args, weights=False)
    assert {file.name for file in Path(first.model.folder).iterdir()} == {
        "config.json",
        "generation_config.json",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert first.model.generation["eos_token_id"] == 2

    (Path(first.model.folder) / "model.safetensors").touch()
    for call in ("send", "sendall", "connect"):
        monkeypatch.setattr(socket.socket, call, lambda *_: pytest.fail("the network was used"))
    monkeypatch.setattr("ssl.SSLSocket.send", lambda *_: pytest.fail("the network was used"))
    assert resolve(args) == first


def test_files_that_another_program_left_in_the_cache_are_completed(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    hf_hub_download(SMOL, "config.json")
    context = resolve(ServerArgs(model_path=SMOL, skip_tokenizer_init=True), weights=False)
    assert context.model.generation["eos_token_id"] == 2


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("./absent", "is not a folder"),
        ("a/b/c", "no such folder or hub model"),
        ("someone/absent", "cannot get --model-path someone/absent"),
    ],
)
def test_a_missing_model(location, message, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=message):
        resolve(ServerArgs(model_path=location))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        ("{", "cannot read .*config.json"),
        ("[]", "must hold a JSON object"),
        ('{"architectures": ["GPT2LMHeadModel"]}', "GPT2LMHeadModel.*LlamaForCausalLM"),
        ('{"architectures": 5}', "does not serve"),
        (
            '{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": "x"}',
            "is not valid.*hidden_size",
        ),
        ('{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}', "no safetensors"),
    ],
)
def test_a_broken_folder(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(ConfigError, match=message):
        resolve(ServerArgs(model_path=tmp_path))


def test_a_checkpoints_own_config_code_never_runs(model, resolved):
    folder = model(auto_map={"AutoConfig": "custom.Config"})
    (folder / "custom.py").write_text("raise SystemExit")
    assert resolved(folder, trust_remote_code=True).model.config["hidden_size"] == 4096


def test_overrides_enter_the_text_config(model, resolved):
    folder = model("Qwen3_5", text_config={"hidden_size": 1024, "vocab_size": 500})
    config = resolved(
        folder, json_model_override_args={"text_config": {"vocab_size": 9}}
    ).model.config
    assert (config["hidden_size"], config["vocab_size"]) == (1024, 9)


def test_weights_must_fit_in_memory(model):
    folder = model()
    with (folder / "part.safetensors").open("wb") as file:
        file.truncate(4 * GIB)  # sparse
    index = {"weight_map": {"lm_head.weight": "part.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    host = replace(assume_platform("cpu"), memory=4 * GIB)
    gpus = replace(assume_platform("sm90"), gpu_memory=4 * GIB)
    for platform, flags in (
        (host, {}),
        (host, {"tp_size": 2}),
        (gpus, {}),
        (gpus, {"tp_size": 2, "dtype": "float32"}),
    ):
        with pytest.raises(ConfigError, match=r"need 4.00 GiB.*--quantization"):
            resolve(ServerArgs(model_path=folder, **flags), platform)
    resolve(ServerArgs(model_path=folder, quantization="int8"), host)
    resolve(ServerArgs(model_path=folder, tp_size=2), gpus)
