from decimal import Decimal

import pytest

from samewise.contracts.prompts import Prompt
from samewise.evals import acceptance, load
from samewise.evals.client import Stream


def trial(tokens, histogram, proposed):
    meta = {
        "completion_tokens": tokens,
        "spec_verify_ct": sum(histogram),
        "spec_correct_drafts_histogram": histogram,
        "spec_num_proposed_drafts": proposed,
    }
    return acceptance.Trial([{"meta_info": meta}])


def test_acceptance_counts_the_steps_of_requests_that_never_drafted():
    # 1 + (1 + 2 + 4 + 4) tokens in 4 steps, and 1 + 6 tokens in 6.
    report = acceptance.summarize([trial(12, [1, 1, 0, 2], 12), trial(7, [], 0)], block=4)
    assert report["accept_length"] == 19 / 10
    assert report["accept_length_interval"] == [7 / 6, 12 / 4]
    assert report["accepted_by_position"] == [0.3, 0.2, 0.2]
    assert report["accept_rate"] == 7 / 12


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("9 * 2 = <<9*2=18>>18\n#### 18", "18"),
        ("She pays $1,250.50.", "1250.5"),
        ("So \\boxed{-7}, in 2 steps", "-7"),
        ("#### Step 1\nIt is 6", "6"),
        ("It is 10-4", "4"),
        ("I do not know.", None),
    ],
)
def test_the_final_number(text, number):
    assert acceptance.final_number(text) == (number and Decimal(number))


def test_accuracy_is_over_the_prompts_that_have_answers():
    prompts = [Prompt(("q",), "#### 18"), Prompt(("q",), "#### 3"), Prompt(("q",))]
    assert acceptance.score(prompts, ["It is 18.00.", "3, or rather 4", "3"]) == 0.5
    assert acceptance.score(prompts[2:], ["3"]) is None


def test_load_figures_count_tokens_and_not_pieces():
    streams = [
        Stream([0.1, 0.2, 0.5], {"prompt_tokens": 10, "completion_tokens": 9}),
        Stream([0.3], {"prompt_tokens": 30, "completion_tokens": 1}),
    ]
    report = load.summarize(streams, seconds=2)
    assert (report["prompt_tokens_per_second"], report["output_tokens_per_second"]) == (20, 5)
    means = {name: spread["mean"] for name, spread in report["latency_ms"].items()}
    assert means == pytest.approx(
        {
            "time_to_first_token": 200,
            "inter_token": 200,
            "time_per_output_token": 50,
            "end_to_end": 400,
        }
    )
    assert report["latency_ms"]["inter_token"]["max"] == pytest.approx(300)
