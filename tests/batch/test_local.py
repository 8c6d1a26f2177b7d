import threading
import time

from samewise.args import ServerArgs
from samewise.batch.runner import run_batch
from samewise.engine.tokenizer import Tokenizer
from tests.batch.jobs import request, save
from tests.checkpoints import tiny_checkpoint


def test_few_threads_tokenize_since_each_keeps_its_own_word_cache(tmp_path, monkeypatch):
    threads, encode = set(), Tokenizer.encode

    def slowly(*arguments):
        threads.add(threading.get_ident())
        time.sleep(0.01)  # a pool starts another thread only while all are busy
        return encode(*arguments)

    monkeypatch.setattr(Tokenizer, "encode", slowly)
    source = save(tmp_path / "in.jsonl", map(request, range(20)))
    args = ServerArgs(model_path=tiny_checkpoint("llama"))
    assert run_batch(args, source, tmp_path / "out.jsonl") == "20 of 20 requests answered"
    assert 0 < len(threads) <= 2
