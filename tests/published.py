"""Tiny checkpoints in the published low-precision formats, made by those formats' own libraries.

Each builder writes `root/encoded`, and `root/decoded`: the float32 weights that its library reads.
"""

import copy
import json
import re
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.checkpoints import tiny_checkpoint, transformers_model

# Whole blocks of 32 channels, also on two ranks, but a partial block of 128.
BLOCKY = {"hidden_size": 192, "intermediate_size": 320, "head_dim": 32}


def read_tensors(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


def save_copy(source, folder, tensors, settings=None):
    """The checkpoint `source` with other tensors, and `settings` as its quantization_config."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    save_file(
        {n: t.detach().clone().contiguous() for n, t in tensors.items()},
        folder / "model.safetensors",
    )
    if settings:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def block_fp8(root, family, published_names=True, **overrides):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    source = tiny_checkpoint(family, published_names, **overrides)
    settings = FineGrainedFP8Config()
    library = SimpleNamespace(quantization_config=settings)
    encoded, decoded = read_tensors(source), read_tensors(source)
    for name in filter(re.compile(r".*_proj(_with_mqa)?(\.weight)?$").match, decoded):
        rows, columns = decoded[name].shape[-2:]
        padded = functional.pad(decoded[name], (0, -columns % 128, 0, -rows % 128))
        codes, scales = Fp8Quantize(library)._quantize_one(name, padded).values()
        values = Fp8Dequantize(library)._dequantize_one(codes, scales)
        encoded[name], decoded[name] = codes[..., :rows, :columns], values[..., :rows, :columns]
        encoded[f"{name}_scale_inv"] = scales
    save_copy(
        source, root / "encoded", encoded, json.loads(settings.to_json_string(use_diff=False))
    )
    save_copy(source, root / "decoded", decoded)


def mxfp4(root):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = tiny_checkpoint("gpt_oss", hidden_size=96, intermediate_size=128)
    encoded, decoded = read_tensors(source), read_tensors(source)
    generator = torch.Generator().manual_seed(0)
    for name in filter(re.compile(r".*\.experts\..*_proj$").match, decoded):
        experts, inputs, outputs = encoded.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
        encoded[f"{name}_blocks"], encoded[f"{name}_scales"] = blocks, scales
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    save_copy(source, root / "encoded", encoded, settings)
    save_copy(source, root / "decoded", decoded)


def compressed_tensors(root, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    source = tiny_checkpoint("qwen3", hidden_size=128, intermediate_size=384, head_dim=64)
    model = copy.deepcopy(transformers_model(source))
    ignored = ["lm_head", r"re:.*\.0\.self_attn\.k_proj"]
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=ignored)
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            groups = module.weight.detach().unflatten(1, (module.weight_scale.shape[1], -1))
            scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
            module.weight_scale.data = scales
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(save_copy(source, root / "encoded", model.state_dict()))
    compressor.decompress_model(model)
    save_copy(
        source, root / "decoded", {name: model.state_dict()[name] for name in read_tensors(source)}
    )
