"""lm-evaluation-harness scores a server as it scores the same model in transformers."""

import json

import pytest

from tests.serving import SMOL, Server

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a small fish", "Rome"]},
    {"question": "Two plus two makes", "choices": ["four", "twenty-two 🦜", "five"]},
    {"question": "Water freezes at", "choices": ["zero degrees", "noon", "the café"]},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 12, "do_sample": False},
    },
}


@pytest.mark.slow
def test_local_completions_matches_the_transformers_back_end(tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, QUESTIONS)))
    for name, task in TASKS.items():
        source = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")}
        common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        task = {"task": name, "doc_to_text": "question", **common, **task}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def answers(backend, **arguments):
        samples = simple_evaluate(
            backend, arguments, list(TASKS), batch_size=4, device="cpu", task_manager=manager
        )["samples"]
        return [[r for s in samples[name] for r in s["filtered_resps"]] for name in TASKS]

    with Server(SMOL, dtype="float32") as server:
        url = f"{server.url}/v1/completions"
        scores, texts = answers("local-completions", model=SMOL, base_url=url)
    expected_scores, expected_texts = answers("hf", pretrained=SMOL, dtype="float32")

    assert len(scores) == 9 and texts == expected_texts
    assert [s[0] for s in scores] == pytest.approx([s[0] for s in expected_scores], abs=1e-3)
    assert [s[1] for s in scores] == [s[1] for s in expected_scores]  # whether each was greedy
