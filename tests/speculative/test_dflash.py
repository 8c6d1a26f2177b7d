"""The served draft against transformers' Muse Glimmer assistant, which is the same network."""

import random

import pytest
import torch
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

from samewise.contracts.errors import ConfigError
from samewise.contracts.plan import Pick, StepPlan
from tests.checkpoints import VOCAB_SIZE, tiny_checkpoint, transformers_model
from tests.drafts import BLOCK, CONFIG, HIDDEN, MASK, draft_weights, save_draft
from tests.stepping import GREEDY, executor_for, run, segment

*CONTEXT, ANCHOR = random.Random(0).choices(range(5, VOCAB_SIZE), k=38)
WINDOW = 4  # shorter than the block, so that both of its edges matter
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}


def assistant(**settings):
    sizes = {k: v for k, v in CONFIG.items() if k not in ("architectures", "model_type")}
    config = MuseGlimmerAssistantConfig(**sizes | sizes.pop("dflash_config") | settings)
    config._attn_implementation = "eager"
    model = MuseGlimmerAssistantModel(config)
    weights = draft_weights()
    weights["encoder.fc.weight"] = weights.pop("fc.weight")
    weights["encoder.output_norm_enc.weight"] = weights.pop("hidden_norm.weight")
    model.load_state_dict(weights)
    return model.eval()


@torch.no_grad()
def oracle_logprobs(model, masks=None, mask_row=None):
    target, taps = transformers_model(tiny_checkpoint("llama")), []
    hooks = [
        layer.register_forward_hook(lambda _, __, output: taps.append(output))
        for layer in target.model.layers
    ]
    target(torch.tensor([CONTEXT]))
    for hook in hooks:
        hook.remove()
    embedded = target.model.embed_tokens(torch.tensor([[ANCHOR] + [MASK] * (BLOCK - 1)]))
    if mask_row is not None:
        embedded[0, 1:] = mask_row
    hidden = model(embedded, torch.cat(taps, dim=2), attention_mask=masks).last_hidden_state
    return target.lm_head(hidden[0, 1:]).log_softmax(1)


def dense_mask(window, causal):
    keys = torch.arange(len(CONTEXT) + BLOCK)
    distance = keys[-BLOCK:, None] - keys
    visible = (distance.abs() < window) & ((distance >= 0) | (not causal))
    return torch.where(visible, 0.0, -torch.inf)[None, None]


def assert_serves(folder, expected, backend="reference"):
    executor = executor_for(
        tiny_checkpoint("llama"),
        speculative_draft_model_path=str(folder),
        attention_backend=backend,
        skip_tokenizer_init=False,
    )
    run(executor, segment(CONTEXT[:30]))
    run(executor, segment([*CONTEXT[30:], 9, 9], 30))  # two rejected rows, to be overwritten
    picks = [Pick(row, GREEDY) for row in range(1, BLOCK)]
    block = segment([ANCHOR] + [executor.mask_token] * (BLOCK - 1), len(CONTEXT), picks=picks)
    assert executor.propose(StepPlan([block])) == expected.argmax(1).tolist()

    hidden, starts = executor._proposer.run([block])
    logprobs = executor._head.launch(hidden, [block], starts).wait().logprobs
    torch.testing.assert_close(torch.tensor(logprobs), expected.max(1).values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_saved_assistant_is_sliding_and_bidirectional(tmp_path, backend):
    model = assistant()
    model.save_pretrained(tmp_path)
    everything = dense_mask(2048, causal=False)
    assert_serves(tmp_path, oracle_logprobs(model, {"sliding_attention": everything}), backend)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("is_causal", "sliding_is_causal", "full_is_causal"),
    [(None, True, False), (True, True, True), (False, False, False)],
)
def test_causality(tmp_path, backend, is_causal, sliding_is_causal, full_is_causal):
    masks = {
        "sliding_attention": dense_mask(WINDOW, sliding_is_causal),
        "full_attention": dense_mask(10**6, full_is_causal),
    }
    expected = oracle_logprobs(assistant(**MIXED), masks)
    assert_serves(save_draft(tmp_path, **MIXED, is_causal=is_causal), expected, backend)


def test_prefixed_names_a_looked_up_mask_token_and_an_own_mask_row(tmp_path):
    model = assistant(layer_types=["full_attention"] * 2)
    masks = {"full_attention": dense_mask(10**6, causal=False)}
    prefixed = {f"model.{name}": value for name, value in draft_weights().items()}
    save_draft(tmp_path, prefixed, dflash_config={"target_layer_ids": [0, 1]})
    assert_serves(tmp_path, oracle_logprobs(model, masks))

    row = torch.linspace(-1, 1, HIDDEN)
    torch.save({"embedding": row, "mask_token_id": MASK}, tmp_path / "mask_embedding.pt")
    assert_serves(tmp_path, oracle_logprobs(model, masks, row))


@pytest.mark.parametrize("saved", [{}, {"embedding": torch.zeros(3)}, None])
def test_a_wrong_or_empty_mask_file_is_named(tmp_path, saved):
    (path := save_draft(tmp_path) / "mask_embedding.pt").touch()
    if saved is not None:
        torch.save(saved, path)
    with pytest.raises(ConfigError, match=r"mask_embedding\.pt does not hold"):
        executor_for(tiny_checkpoint("llama"), speculative_draft_model_path=str(tmp_path))


@pytest.mark.parametrize(
    ("extra", "named"), [("prefix_gru.weight_ih", "Domino"), ("selector.weight", "selector.weight")]
)
def test_leftover_tensors_are_refused(tmp_path, extra, named):
    save_draft(tmp_path, draft_weights() | {extra: torch.zeros(1)})
    with pytest.raises(ConfigError, match=named):
        executor_for(tiny_checkpoint("llama"), speculative_draft_model_path=str(tmp_path))
