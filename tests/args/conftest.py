import json

import pytest

from samewise.args import ServerArgs, resolve
from samewise.contracts.platform import assume_platform

MODEL_TYPES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "NemotronHForCausalLM": "nemotron_h",
    "GraniteMoeHybridForCausalLM": "granitemoehybrid",
    "FalconH1ForCausalLM": "falcon_h1",
    "Lfm2ForCausalLM": "lfm2",
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "Gemma2ForCausalLM": "gemma2",
    "Gemma3ForConditionalGeneration": "gemma3",
    "Gemma4ForConditionalGeneration": "gemma4",
    "GptOssForCausalLM": "gpt_oss",
}


@pytest.fixture
def model(tmp_path_factory):
    """A folder with only a config.json: transformers' full-size defaults, and these entries."""

    def save(family="Llama", **config):
        [architecture] = [name for name in MODEL_TYPES if name.startswith(family + "For")]
        folder = tmp_path_factory.mktemp(family)
        named = {"architectures": [architecture], "model_type": MODEL_TYPES[architecture]}
        (folder / "config.json").write_text(json.dumps(named | {"dtype": "bfloat16"} | config))
        return folder

    return save


@pytest.fixture
def resolved(model):
    """The context for a family's name or a folder, on a platform or the name of one."""

    def run(source="Llama", on="cpu", **flags):
        folder = model(source) if isinstance(source, str) else source
        platform = assume_platform(on) if isinstance(on, str) else on
        return resolve(ServerArgs(model_path=folder, **flags), platform, weights=False)

    return run
