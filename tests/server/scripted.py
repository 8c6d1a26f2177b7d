"""A hybrid checkpoint that has learned one reply by heart, with an awkward tokenizer."""

import json
from pathlib import Path

import torch
from tokenizers import AddedToken, processors
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints import VOCAB_SIZE, tiny_checkpoint

# Each piece is one token, and each token is followed by the next whatever came before.
SCRIPT = [
    *("<think>", "Rain ", "is likely.", "</think>", "Let me ", "look.", "<tool_call>"),
    *("<function=weather>", "<parameter=days>", "30", "</parameter></function>", "</tool_call>"),
    *("<tool_call><function=", "now>", "</function></tool_call>", " Done."),
]
TEMPLATE = (
    "{{ bos_token }}{% if tools %}Call one of {{ tools | length }} with <function=NAME>.{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tool_calls }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking is false %}<think></think>"
    "{% endif %}{% endif %}"
)
BEGIN, END = 1, 2


def save_scripted(folder: Path) -> Path:
    source = tiny_checkpoint(
        "qwen3_5", vocab_size=VOCAB_SIZE + len(SCRIPT), tie_word_embeddings=False
    )
    tokenizer = AutoTokenizer.from_pretrained(source)
    special = ("<think>", "</think>", "</tool_call>")  # families differ in which they mark so
    tokenizer.add_tokens([AddedToken(piece, special=piece in special) for piece in SCRIPT])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|begin|> $A", special_tokens=[("<|begin|>", BEGIN)]
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)

    script = tokenizer.convert_tokens_to_ids(SCRIPT)
    model = AutoModelForCausalLM.from_pretrained(source)
    embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                weight.zero_()
        embedding.zero_()
        embedding[:, 0] = 1  # any other token starts the script
        embedding[script] = torch.eye(embedding.shape[1])[1 : len(script) + 1]
        head.zero_()
        head[[*script, END], range(len(script) + 1)] = 1
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": END}))
    return folder
