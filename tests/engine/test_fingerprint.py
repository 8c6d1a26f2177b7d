import pytest

from samewise.args import ServerArgs, resolve
from samewise.engine.fingerprint import fingerprint
from tests.checkpoints import tiny_checkpoint


@pytest.mark.parametrize(("library", "matters"), [("llvmlite", True), ("triton", False)])
def test_the_back_ends_compiler_is_part_of_it(tmp_path, monkeypatch, library, matters):
    context = resolve(ServerArgs(model_path=str(tiny_checkpoint("llama")), device="cpu"))
    before = fingerprint(context)
    (installed := tmp_path / f"{library}-99.dist-info").mkdir()
    (installed / "METADATA").write_text(f"Name: {library}\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert (fingerprint(context) != before) == matters
