import pytest

from tests.checkpoints import tiny_checkpoint
from tests.server.scripted import save_scripted
from tests.serving import Server, smol_tokenizer


@pytest.fixture(scope="session")
def server():
    """Random weights behind a real tokenizer and chat template."""
    folder = tiny_checkpoint("llama", vocab_size=49152)
    with Server(folder, tokenizer_path=smol_tokenizer(), context_length=256) as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted(scripted_folder):
    """A known reply, a key, one slot, a short queue, and a context that takes minutes to fill."""
    flags = {"api_key": "open-sesame", "max_running_requests": 1, "max_queued_requests": 4}
    context = '{"max_position_embeddings": 200000}'
    with Server(scripted_folder, json_model_override_args=context, **flags) as server:
        yield server
        server.wait_until_idle()
        assert "Traceback" not in server.log
