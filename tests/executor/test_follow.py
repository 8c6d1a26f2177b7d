import dataclasses

import pytest
from msgspec.structs import replace

from samewise.args import ServerArgs, resolve
from samewise.contracts.errors import ConfigError
from samewise.executor.follow import adopt
from tests.checkpoints import tiny_checkpoint


def context(family="llama", **flags):
    return resolve(ServerArgs(model_path=str(tiny_checkpoint(family)), **flags))


def test_a_node_takes_the_first_ones_flags_and_keeps_its_own_files_and_cores():
    leader, own = context(mem_fraction_static=0.5, threads=3), context(threads=1)
    leader = replace(leader, args=dataclasses.replace(leader.args, tokenizer_path="/on/node/0"))
    adopted = adopt(leader, own)
    assert adopted.args.mem_fraction_static == 0.5
    assert adopted.sources["mem_fraction_static"] == "user"
    assert (adopted.args.tokenizer_path, adopted.args.threads) == (own.args.tokenizer_path, 1)


def test_a_node_with_another_model_is_refused():
    with pytest.raises(ConfigError, match="another model"):
        adopt(context(), context("qwen3_5"))
