"""/v1/completions, through OpenAI's client."""

import json
import re

import pytest
from transformers import AutoTokenizer

from tests.checkpoints import tiny_checkpoint, transformers_logprobs
from tests.server.scripted import SCRIPT
from tests.serving import smol_tokenizer

PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(smol_tokenizer())


def complete(server, prompt=PROMPT, stream=False, **fields):
    body = {"max_tokens": 12, "temperature": 0, **fields}
    return server.client.completions.create(
        model="any", prompt=prompt, stream=stream, extra_body=body
    )


def joined(chunks, index=0):
    """One choice's text and its finish reasons."""
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(c.text for c in choices), [c.finish_reason for c in choices if c.finish_reason]


def test_no_part_of_a_stop_is_streamed_and_held_text_is_released(server):
    free = complete(server, logprobs=0).choices[0]
    offsets = free.logprobs.text_offset
    first = next(i for i in range(1, 8) if offsets[i + 1] - offsets[i] > 1)
    start = offsets[first] + 1
    stop = free.text[start : offsets[first + 2] + 1]  # from inside one token into the third

    assert joined(complete(server, stream=True, stop=stop)) == (free.text[:start], ["stop"])
    whole = complete(server, stop=["never", stop])
    assert (whole.choices[0].text, whole.usage.completion_tokens) == (free.text[:start], first + 3)
    cut = joined(complete(server, stream=True, stop=stop, max_tokens=first + 2))
    assert cut == (free.text[: offsets[first + 2]], ["length"])


@pytest.mark.parametrize("max_tokens", [1, 2, 4, 20])
def test_characters_of_several_tokens_stream_whole(server, max_tokens):
    whole = complete(server, regex="🦜龘é", max_tokens=max_tokens).choices[0].text
    assert joined(complete(server, stream=True, regex="🦜龘é", max_tokens=max_tokens))[0] == whole
    assert "🦜龘é".startswith(whole.removesuffix("\ufffd"))
    assert (whole == "🦜龘é") == (max_tokens == 20)


def test_echo_scores_the_prompt_as_transformers_does_cold_and_cached(server, tokenizer):
    prompt = "Scoring é is a way to grade 🦜 models."
    tokens = tokenizer.encode(prompt)
    oracle = transformers_logprobs(tiny_checkpoint("llama", vocab_size=49152), tokens)
    cold, warm = (complete(server, prompt, echo=True, logprobs=1, max_tokens=0) for _ in range(2))

    choice = cold.choices[0]
    assert (choice.text, choice.finish_reason, cold.usage.completion_tokens) == (
        prompt,
        "length",
        0,
    )
    assert choice.logprobs == warm.choices[0].logprobs
    scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
    assert scores[0] is None and tops[0] is None
    assert scores[1:] == pytest.approx(
        oracle[range(len(tokens) - 1), tokens[1:]].tolist(), abs=1e-3
    )
    best = [max(top.values()) for top in tops[1:]]
    assert best == pytest.approx(oracle[:-1].amax(1).tolist(), abs=1e-3)
    for name, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert name.startswith("bytes:") or prompt[offset:].startswith(name)


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
@pytest.mark.parametrize("prompt", [PROMPT, "A"])
def test_a_streamed_echo_equals_the_whole_one(server, prompt, max_tokens):
    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    whole = complete(server, prompt, **fields)
    chunks = list(complete(server, prompt, stream=True, **fields))
    choice = whole.choices[0]
    assert joined(chunks) == (choice.text, ["length"])
    assert choice.text == prompt + complete(server, prompt, max_tokens=max_tokens).choices[0].text
    for column, values in choice.logprobs:
        assert len(values) == whole.usage.prompt_tokens + max_tokens
        assert values == [v for c in chunks for v in getattr(c.choices[0].logprobs, column)]


def test_scoring_generated_ids_gives_back_their_logprobs(server, tokenizer):
    made = complete(server, logprobs=0, temperature=0.7, return_token_ids=True).choices[0]
    tokens = tokenizer.encode(PROMPT) + made.token_ids
    scored = complete(server, tokens, echo=True, logprobs=0, max_tokens=0).choices[0]
    assert scored.logprobs.token_logprobs[-12:] == made.logprobs.token_logprobs
    assert scored.text == tokenizer.decode(tokens)


def test_seeded_choices_differ_from_each_other_and_repeat(server):
    fields = {"n": 4, "seed": 7, "temperature": 1, "stop": "e"}
    first, again = ([c.text for c in complete(server, **fields).choices] for _ in range(2))
    chunks = list(complete(server, stream=True, **fields))
    assert len(set(first)) == 4
    assert first == again
    assert [joined(chunks, index) for index in range(4)] == [(text, ["stop"]) for text in first]


def test_a_seed_means_the_same_on_every_route(server):
    messages = [{"role": "user", "content": "Hello"}]
    tokens = server.post("/tokenize", messages=messages)["tokens"]
    answers = []
    for seed in (1, 1, 2):
        params = {"max_new_tokens": 6, "sampling_seed": seed}
        chat = server.client.chat.completions.create(
            model="", messages=messages, max_tokens=6, seed=seed
        )
        [answer] = {
            complete(server, tokens, max_tokens=6, temperature=1, seed=seed).choices[0].text,
            server.post("/generate", input_ids=tokens, sampling_params=params)["text"],
            chat.choices[0].message.content,
        }
        answers.append(answer)
    assert answers[0] == answers[1] != answers[2]


def test_an_unseeded_request_reports_the_seed_that_repeats_it(server):
    one, other = complete(server, [PROMPT, PROMPT], temperature=1).choices
    assert one.text != other.text
    assert complete(server, temperature=1, seed=other.sampling_seed).choices[0].text == other.text


def test_each_choice_finishes_once_and_usage_is_true(server, tokenizer):
    options = {"include_usage": True}
    chunks = list(complete(server, stream=True, n=3, max_tokens=2, stream_options=options))
    assert [joined(chunks, index)[1] for index in range(3)] == [["length"]] * 3
    assert [chunk.usage is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    usage, prompt = chunks[-1].usage, len(tokenizer.encode(PROMPT))
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        prompt,
        6,
        prompt + 6,
    )
    assert len({(chunk.id, chunk.system_fingerprint) for chunk in chunks}) == 1


def test_prompt_lists_keep_their_order_as_text_or_ids(server, tokenizer):
    prompts = ["One", "Two words", "And three words"]
    alone = [complete(server, prompt).choices[0].text for prompt in prompts]
    for given in (prompts, tokenizer(prompts).input_ids):
        choices = complete(server, given, n=2).choices
        assert [choice.index for choice in choices] == list(range(6))
        assert [choice.text for choice in choices] == [text for text in alone for _ in range(2)]


@pytest.mark.parametrize(
    "greedy",
    [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}],
)
def test_settings_at_their_edge_are_greedy(server, greedy):
    sampled = complete(server, **{"temperature": 1} | greedy)
    assert sampled.choices[0].text == complete(server).choices[0].text


def test_bias_penalties_and_end_of_sequence_settings_arrive(server, tokenizer):
    [word] = tokenizer.encode(" cat")
    assert complete(server, logit_bias={word: 100}, max_tokens=3).choices[0].text == " cat" * 3
    for penalty in ({"frequency_penalty": 2}, {"repetition_penalty": 50}):
        assert complete(server, logit_bias={word: 9}, **penalty).choices[0].text.count(" cat") < 9

    def eager_to_end(**fields):
        result = complete(server, logit_bias={tokenizer.eos_token_id: 100}, max_tokens=4, **fields)
        return (
            result.usage.completion_tokens,
            result.choices[0].finish_reason,
            result.choices[0].text,
        )

    assert eager_to_end() == (1, "stop", "")
    assert eager_to_end(min_tokens=2)[:2] == (3, "stop")
    assert eager_to_end(ignore_eos=True) == (4, "length", "")
    assert eager_to_end(ignore_eos=True, stop="<|im_end|>") == (1, "stop", "")
    assert eager_to_end(ignore_eos=True, skip_special_tokens=False)[2] == "<|im_end|>" * 4


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{2}/[a-c]\n"}, r"[0-9]{2}/[a-c]\n"),
        ({"choice": ['say "yes"', "no\\"]}, r'say "yes"|no\\'),
        ({"ebnf": 'root ::= "<" [0-9] ">"'}, "<[0-9]>"),
        ({"choice": [f"word {number}" for number in range(500)]}, r"word \d+"),
        ({"grammar": 'start: "a" | "b" start'}, "b*a"),
        ({"json_schema": json.dumps({"enum": [[1, 2]]})}, r"\[1, 2]"),
    ],
)
def test_constraints_are_met(server, constraint, pattern):
    choice = complete(server, max_tokens=60, temperature=1, seed=0, **constraint).choices[0]
    assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


@pytest.mark.parametrize(
    "ending", [{"stop": "me lo"}, {"max_new_tokens": 7}, {"stop_token_ids": [265]}]
)
def test_an_ending_inside_an_accepted_draft_changes_nothing(scripted, ending):
    def run(draft_tokens):
        params = {"speculative_num_draft_tokens": draft_tokens, **ending}
        prompt = "".join(SCRIPT) + " Again:"
        return scripted.post("/generate", text=prompt, sampling_params=params, return_logprob=True)

    plain, drafted = run(0), run(12)
    assert plain["meta_info"]["spec_verify_ct"] == 0
    assert drafted["meta_info"]["spec_num_correct_drafts"] >= len(plain["output_ids"]) - 2 > 2
    assert (drafted["text"], drafted["output_ids"]) == (plain["text"], plain["output_ids"])
    for name in ("output_token_logprobs", "completion_tokens", "finish_reason"):
        assert drafted["meta_info"][name] == plain["meta_info"][name]
    assert scripted.state()["avg_spec_accept_length"] > 1
