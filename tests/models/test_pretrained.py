"""On real weights, bfloat16 is as close to float32 as transformers' own bfloat16 is."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.harness import Rig, job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A lighthouse keeper once had to climb the tower every few hours to wind the clockwork that "
    "turned the lens. The lens gathered the light of a single flame into beams, and each tower "
    "flashed in its own rhythm, so that a sailor could tell one headland from the next. When "
    "electricity came, the keepers left one by one.\n\ndef flashes(period, hours):\n    return "
    "int(hours * 3600 // period)\n\nWith a period of 15 seconds, a night of 12 hours has 2880 "
    "flashes. Most ships now steer by satellite, but the lights still burn, since a receiver can "
    "fail and a window cannot."
)


def test_bfloat16_error_is_no_worse_than_transformers():
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(TEXT)
    rig = Rig(MODEL, dtype="bfloat16", max_total_tokens=512, max_running_requests=1)
    answer = rig.alone(job(tokens, score_from=1, max_new_tokens=0, top_logprobs=16))
    ours = torch.tensor([[value for value, _ in row.top] for row in answer.prompt_logprobs])
    scored = torch.tensor([[token for _, token in row.top] for row in answer.prompt_logprobs])

    def theirs(dtype):
        model = AutoModelForCausalLM.from_pretrained(Path(rig.context.model.folder), dtype=dtype)
        with torch.no_grad():
            logits = model(torch.tensor([tokens[:-1]])).logits[0]
        return logits.float().log_softmax(1).gather(1, scored)

    exact = theirs(torch.float32)
    error, their_error = ((found - exact).abs().mean() for found in (ours, theirs(torch.bfloat16)))
    print(f"mean error {error:.4f}, transformers' {their_error:.4f}")
    assert error <= 1.1 * their_error
