import json
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from click.testing import CliRunner
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from samewise import Engine
from samewise.args import ServerArgs, resolve
from samewise.cli import main
from samewise.contracts.dflash import read_draft_config
from samewise.contracts.platform import GIB, detect_platform
from samewise.models.tensors import Checkpoint
from samewise.training.blocks import Blocks, TrainingOps
from samewise.training.features import Target
from samewise.training.responses import Response, read_responses
from samewise.training.student import Student
from tests.batch.jobs import save
from tests.checkpoints import tiny_checkpoint
from tests.drafts import BLOCK, CONFIG, HIDDEN, save_draft
from tests.speculative.test_dflash import assistant

QUESTIONS = ["What is 2 + 2?", "Name a colour."]
GREEDY = {"temperature": 0, "max_new_tokens": 24}


def test_blocks_that_train_together_equal_transformers_one_by_one(tmp_path):
    target = {"hidden_size": HIDDEN, "num_hidden_layers": 2, "vocab_size": 100}
    ops = TrainingOps(torch.device("cpu"), torch.float32)
    student = Student(read_draft_config(CONFIG, target), ops, Checkpoint(save_draft(tmp_path)))
    torch.manual_seed(0)
    texts = [(torch.randn(12, 2 * HIDDEN), [3, 5, 12]), (torch.randn(9, 2 * HIDDEN), [9])]
    pairs = [(features, anchor) for features, anchors in texts for anchor in anchors]
    embedded = torch.randn(len(pairs), BLOCK, HIDDEN)
    blocks = Blocks(
        torch.cat([anchor + torch.arange(BLOCK) for _, anchor in pairs]),
        [len(features) for features, _ in texts],
        [torch.tensor(anchors).repeat_interleave(BLOCK) for _, anchors in texts],
    )
    together = student(torch.cat([f for f, _ in texts]), embedded.flatten(0, 1), blocks)

    oracle = assistant(layer_types=["full_attention"] * 2)
    alone = [
        oracle(block[None], features[None, :anchor], {"full_attention": None}).last_hidden_state[0]
        for block, (features, anchor) in zip(embedded, pairs, strict=True)
    ]
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-4, rtol=0)


def test_a_line_cut_short_by_a_kill_is_dropped(tmp_path):
    whole = b'{"index":0,"prompt":[1],"output":[2],"seconds":1.0}\n'
    (path := tmp_path / "responses.jsonl").write_bytes(whole + whole[:20])
    assert [response.tokens for response in read_responses(path)] == [[1, 2]]
    assert path.read_bytes() == whole


def train(tmp_path, minutes, *flags):
    prompts = save(tmp_path / "prompts.jsonl", [{"question": text} for text in QUESTIONS])
    command = [sys.executable, "-m", "samewise", "train-draft", "--prompts", prompts]
    command += ["--model-path", tiny_checkpoint("llama"), "--output", tmp_path / "draft"]
    command += ["--minutes", str(minutes), "--max-new-tokens", "24", "--layers", "1", *flags]
    command += ["--threads", "1"]  # torch's threads spin for each other when the cores are shared
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_budget_that_generating_has_spent_is_explained(tmp_path):
    (work := tmp_path / "draft" / "training").mkdir(parents=True)
    response = {"index": 0, "prompt": [5], "output": [6, 7], "seconds": 70.0}
    (work / "responses.jsonl").write_text(json.dumps(response) + "\n")
    assert "more --minutes" in train(tmp_path, 1).stderr.splitlines()[-1]
    assert not (tmp_path / "draft" / "model.safetensors").exists()


def test_responses_follow_a_given_template_on_an_engine_with_its_own_defaults(
    tmp_path, monkeypatch
):
    def note_engine(args):
        started.append(args)
        return Engine(args)

    started = []
    monkeypatch.setattr("samewise.training.responses.Engine", note_engine)
    monkeypatch.setattr("samewise.training.job._train", lambda *_: 1.0)
    (template := tmp_path / "own.jinja").write_text("ab")
    prompts = save(tmp_path / "prompts.jsonl", [{"question": "c"}])
    flags = [f"--model={tiny_checkpoint('llama')}", f"--chat-template={template}", "--threads=1"]
    flags += [f"--prompts={prompts}", f"--output={tmp_path / 'draft'}", "--max-new-tokens=4"]
    result = CliRunner().invoke(main, ["train-draft", *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    [response] = read_responses(tmp_path / "draft" / "training" / "responses.jsonl")
    assert len(response.prompt) == 2
    # An explicit fraction would let the prefix cache fill most of the machine.
    assert [args.mem_fraction_static for args in started] == [None]


def test_a_run_resumes_on_a_moved_model_but_not_on_other_weights(tmp_path, monkeypatch):
    def run(model):
        flags = [f"--model={model}", f"--prompts={prompts}", f"--output={tmp_path / 'draft'}"]
        return CliRunner().invoke(main, ["train-draft", *flags])

    responses = [Response(0, [5], [6, 7], 1.0)]
    monkeypatch.setattr("samewise.training.job.generate_responses", lambda *_: responses)
    monkeypatch.setattr("samewise.training.job._train", lambda *_: 1.0)
    prompts = save(tmp_path / "prompts.jsonl", [{"question": "c"}])
    copy = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "copy")
    assert [run(model).exit_code for model in (tiny_checkpoint("llama"), copy)] == [0, 0]
    path = min(copy.glob("*.safetensors"))
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, path)
    assert "a run with other weights" in run(copy).output


def test_features_are_kept_only_within_the_containers_memory():
    def is_kept(memory):
        platform = replace(detect_platform(), memory=memory)
        context = replace(resolve(args), platform=platform)
        target = Target(context, taps=[0], max_tokens=3)
        return torch.equal(target.features(0, [5, 6, 7]), target.features(0, [8, 9, 10]))

    args = ServerArgs(model_path=tiny_checkpoint("llama"), attention_backend="reference", threads=1)
    assert is_kept(memory=64 * GIB)
    assert not is_kept(memory=psutil.Process().memory_info().rss // 2)


@pytest.mark.slow
def test_a_trained_draft_is_accepted_changes_nothing_and_resumes(tmp_path):
    minutes, state = 0.0, tmp_path / "draft" / "training" / "state.pt"
    # The budget is wall time, so a busy machine needs more of it to take the same steps.
    while not state.exists() or torch.load(state)["acceptance"] < 3:
        minutes += 0.25
        assert minutes <= 3
        assert (finished := train(tmp_path, minutes)).returncode == 0, finished.stderr

    draft = str(tmp_path / "draft")
    with Engine(tiny_checkpoint("llama"), speculative_draft_model_path=draft) as engine:
        chat = [{"role": "user", "content": QUESTIONS[0]}]
        plain, drafted = (
            engine.chat(chat, GREEDY, return_logprob=True, speculative_num_draft_tokens=count)
            for count in (0, 6)
        )
    assert drafted["meta_info"]["spec_accept_length"] > 2.5
    key = "output_token_logprobs"
    assert drafted["meta_info"][key] == plain["meta_info"][key]

    weights = (tmp_path / "draft" / "model.safetensors").read_bytes()
    assert train(tmp_path, minutes).returncode == 0
    refused = train(tmp_path, minutes + 1, "--block-size", "4")
    assert refused.returncode != 0
    assert "other block_size" in refused.stderr
    assert (tmp_path / "draft" / "model.safetensors").read_bytes() == weights
