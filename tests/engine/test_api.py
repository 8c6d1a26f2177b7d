"""The Engine, on a real scheduler process."""

import asyncio
import gc
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from safetensors.torch import load_file, save_file

from samewise import Engine
from samewise.contracts.errors import ConfigError, EngineDeadError, RequestError, SamewiseError
from tests.checkpoints import tiny_checkpoint, transformers_logprobs
from tests.serving import has_ended, wait_until

SHORT = {"max_new_tokens": 8, "sampling_seed": 1, "ignore_eos": True}
ENDLESS = {"ignore_eos": True}
POISON = 200


def checkpoint():
    return tiny_checkpoint("llama", max_position_embeddings=200_000, tie_word_embeddings=False)


@pytest.fixture(scope="module")
def engine():
    with Engine(model_path=checkpoint()) as engine:
        yield engine


def state(engine):
    return engine.get_server_info()["internal_states"][0]


def scheduler_of(engine):
    return psutil.Process(engine.get_server_info()["scheduler_pid"])


def test_logprob_rows_are_the_models_own(engine):
    prompt = [9, 40, 77, 31]
    options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    result = engine.generate(input_ids=prompt, sampling_params=SHORT | {"top_k": 5}, **options)
    meta, tokens = result["meta_info"], prompt + result["output_ids"]
    oracle = transformers_logprobs(checkpoint(), tokens)[:-1]

    rows = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    assert rows[0] == (None, 9, "%") and [token for _, token, _ in rows] == tokens
    expected = oracle[range(len(oracle)), tokens[1:]].tolist()
    assert [value for value, _, _ in rows[1:]] == pytest.approx(expected, abs=1e-3)
    tops = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
    assert [[token for _, token, _ in top] for top in tops] == oracle.topk(2).indices.tolist()
    assert (meta["prompt_tokens"], meta["completion_tokens"], meta["sampling_seed"]) == (4, 8, 1)

    options["logprob_start_len"] = 2
    later = engine.generate(input_ids=prompt, sampling_params={"max_new_tokens": 0}, **options)
    assert later["meta_info"]["input_token_logprobs"] == rows[2:4]


def test_a_repeat_hits_the_cache_until_it_is_flushed(engine):
    def cached():
        return engine.generate("A prompt of its own", SHORT)["meta_info"]["cached_tokens"]

    cached()
    assert cached() == 18
    engine.flush_cache()
    assert cached() == 0


def test_a_bad_item_neither_aborts_nor_shifts_the_others(engine):
    prompts = ["one", "x" * 200_001, "two", 7, "\ud800", "three", "four"]
    params = [SHORT | {"n": 2}] * 5 + [{"temperature": -1}, SHORT]
    results = engine.generate(prompts, params)
    failed = [index for index, result in enumerate(results) if "error" in result]
    assert failed == [2, 3, 6, 7, 8, 9, 10]
    assert "200001 tokens" in results[2]["error"] and "temperature" in results[10]["error"]
    for index, prompt in [(0, "one"), (4, "two"), (11, "four")]:
        assert results[index]["output_ids"] == engine.generate(prompt, SHORT)["output_ids"]
    assert engine.generate([]) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"prompt": "a", "sampling_params": {"max_tokens": 3}}, "max_tokens is not supported"),
        ({"prompt": "a", "image_data": "cat.png"}, "image_data is not supported"),
        ({"prompt": "a", "input_ids": [1]}, "either"),
        ({"prompt": ["a", "b"], "sampling_params": [{}]}, "1 sampling_params for 2 prompts"),
        ({"prompt": "a", "cache_salt": "\ud800"}, "cache_salt"),
        ({"prompt": "a", "sampling_params": {"regex": "\ud800"}}, "regex"),
        ({"input_ids": [261]}, "0 to 260"),
    ],
)
def test_a_bad_call_raises(engine, call, message):
    with pytest.raises(RequestError, match=message):
        engine.generate(**call)


def test_chat_is_the_template_and_then_generate(engine):
    messages = [{"role": "user", "content": "Hi"}]
    expected = engine.generate("<|im_start|>user\nHi<|end|>\n<|im_start|>assistant\n", SHORT)
    assert engine.chat(messages, SHORT)["text"] == expected["text"]
    bad, good = engine.chat([[{"role": "king"}], messages], SHORT)
    assert "role" in bad["error"] and good["text"] == expected["text"]


def test_any_thread_and_any_loop_gets_the_same_answer(engine):
    def blocking(_=None):
        return engine.generate("Hello", SHORT)["text"]

    async def as_in_a_notebook():
        return blocking()

    async def awaited():
        return (await engine.async_generate("Hello", SHORT))["text"]

    async def streamed():
        chunks = await engine.async_generate("Hello", SHORT, stream=True)
        return [chunk["text"] async for chunk in chunks][-1]

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(blocking, range(8)))
    answers += [asyncio.run(call()) for call in (as_in_a_notebook, awaited, awaited, streamed)]
    answers.append(list(engine.generate("Hello", SHORT, stream=True))[-1]["text"])
    assert answers == [blocking()] * 13


def test_leaving_a_stream_or_cancelling_a_call_ends_its_request(engine):
    async def cancel():
        task = asyncio.create_task(engine.async_generate("Go", ENDLESS))
        await asyncio.to_thread(wait_until, lambda: state(engine)["running"])
        task.cancel()

    before = state(engine)["generated_tokens"]
    for _ in engine.generate("Go", ENDLESS, stream=True):
        break
    wait_until(lambda: not state(engine)["running"])
    asyncio.run(cancel())
    wait_until(lambda: not state(engine)["running"])
    assert state(engine)["generated_tokens"] - before < 100_000


def test_a_long_batch_shows_progress_and_a_short_one_does_not(engine, capsys):
    engine.generate(["a"], SHORT)
    assert capsys.readouterr().err == ""
    scheduler = scheduler_of(engine)
    scheduler.suspend()
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(engine.generate, ["a", "b"], SHORT)
        time.sleep(2.1)
        scheduler.resume()
        batch.result()
    assert "2/2" in capsys.readouterr().err


def test_a_second_engine_without_a_tokenizer_survives_nan_and_is_freed(engine, tmp_path):
    folder = shutil.copytree(
        checkpoint(), tmp_path / "model", ignore=shutil.ignore_patterns("tok*")
    )
    for path in folder.glob("*.safetensors"):
        if "model.embed_tokens.weight" in (tensors := load_file(path)):
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
            tensors["model.embed_tokens.weight"][POISON] = float("nan")
            save_file(tensors, path)
    params = SHORT | {"logit_bias": {POISON: -100}}
    second = Engine(folder, skip_tokenizer_init=True)

    poisoned, healthy = second.generate(input_ids=[[5, POISON], [5, 6]], sampling_params=params)
    expected = engine.generate(input_ids=[5, 6], sampling_params=params)["output_ids"]
    assert "not finite" in poisoned["error"] and (healthy["output_ids"], healthy["text"]) == (
        expected,
        "",
    )
    with pytest.raises(SamewiseError, match="not finite"):
        second.generate(input_ids=[POISON])
    for call in ({"prompt": "a"}, {"input_ids": [5], "sampling_params": {"stop": "a"}}):
        with pytest.raises(RequestError, match="skip-tokenizer-init"):
            second.generate(**call)

    scheduler = scheduler_of(second)
    stream = second.generate(input_ids=[5, 6], sampling_params=params, stream=True)
    del second
    gc.collect()
    assert list(stream)[-1]["output_ids"] == expected  # the stream has kept its engine alive
    gc.collect()
    assert has_ended(scheduler)


def test_a_mistyped_keyword_is_named():
    with pytest.raises(ConfigError, match="did you mean context_length"):
        Engine("unused", context_lenght=5)


def test_a_temporary_folder_too_deep_for_sockets_is_named(tmp_path, monkeypatch):
    (deep := tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    with pytest.raises(ConfigError, match="TMPDIR"):
        Engine("unused")
    assert not any(deep.iterdir())


def test_shutdown_fails_open_and_later_calls():
    with Engine(checkpoint(), skip_tokenizer_init=True) as engine, ThreadPoolExecutor() as pool:
        scheduler = scheduler_of(engine)
        call = pool.submit(engine.generate, input_ids=[5], sampling_params=ENDLESS)
        wait_until(lambda: state(engine)["running"])
        engine.shutdown()
        assert has_ended(scheduler)
        for attempt in (call.result, engine.flush_cache, lambda: engine.generate(input_ids=[5])):
            with pytest.raises(EngineDeadError, match="shut down"):
                attempt()
