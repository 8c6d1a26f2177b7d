from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed import DistError

from samewise.ops.mailbox import Mailbox


def test_every_rank_gets_every_part_of_messages_that_fill_several_slots(tmp_path):
    torch.manual_seed(0)
    messages = [torch.randn(3, rows, 1001) for rows in (1, 700, 2)]

    def run(rank):
        mailbox = Mailbox(tmp_path / "mailbox", rank, 3, timeout=60)
        received = [torch.empty_like(message) for message in messages]
        for message, parts in zip(messages, received, strict=True):
            mailbox.exchange(message[rank], parts)
        return received

    with ThreadPoolExecutor(3) as threads:
        for received in threads.map(run, range(3)):
            assert all(map(torch.equal, received, messages))


def test_a_rank_that_never_comes_is_an_error(tmp_path):
    with pytest.raises(DistError, match="in vain"):
        Mailbox(tmp_path / "mailbox", 0, 2, 0.01).exchange(torch.ones(1, 4), torch.ones(2, 1, 4))
