"""The ranks' connections: how they meet, hear rank 0, and notice that one of them is gone."""

import os
import platform
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from torch import distributed

from samewise.args import ServerArgs
from samewise.contracts.errors import ConfigError
from samewise.ops.mailbox import Mailbox

_FOREVER = timedelta(days=3650)  # an idle server sends nothing


class Group:
    """Joins the ranks. Those on one machine meet in `folder`, and others at --dist-init-addr."""

    def __init__(self, args: ServerArgs, rank: int, folder: Path) -> None:
        self.rank, self.size = rank, args.tp_size
        timeout = timedelta(seconds=args.dist_timeout)
        store: distributed.Store
        if args.nnodes == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = _interface_with("127.0.0.1")
            os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"]
            store = distributed.FileStore(str(folder / "store"), self.size)
        else:
            store = self._meet_over_tcp(str(args.dist_init_addr), timeout)
        backend = "cpu:gloo,cuda:nccl" if args.device == "cuda" else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=rank, world_size=self.size, timeout=timeout
        )
        self._messages = distributed.new_group(backend="gloo", timeout=_FOREVER)
        self._lifelines = distributed.new_group(backend="gloo", timeout=_FOREVER)
        self._timeout = timeout
        self.mailbox = None
        if (args.nnodes, args.device, platform.machine()) == (1, "cpu", "x86_64"):
            self.mailbox = Mailbox(folder / "mailbox", rank, self.size, args.dist_timeout)

    def send(self, message: bytes) -> None:
        """From rank 0 to all the others."""
        body = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        for part in (torch.tensor([len(message)]), body):
            sent = distributed.broadcast(part, 0, self._messages, async_op=True)
            sent.wait(self._timeout)

    def receive(self) -> memoryview:
        size = torch.tensor([0])
        distributed.broadcast(size, 0, self._messages)
        body = torch.empty(int(size), dtype=torch.uint8)
        distributed.broadcast(body, 0, self._messages)
        return body.numpy().data

    def watch(self, on_loss: Callable[[int], None]) -> list[threading.Thread]:
        """Call `on_loss(rank)` when a peer ends, even while this rank is idle or stuck."""

        def wait_for(peer: int) -> None:
            with suppress(RuntimeError):  # nothing is ever sent: only a closed socket ends this
                distributed.recv(torch.empty(1), peer, self._lifelines)
            if self.mailbox:
                self.mailbox.peer_lost = True
            on_loss(peer)

        peers = range(1, self.size) if self.rank == 0 else [0]
        threads = [threading.Thread(target=wait_for, args=(peer,), daemon=True) for peer in peers]
        for thread in threads:
            thread.start()
        return threads

    def _meet_over_tcp(self, address: str, timeout: timedelta) -> distributed.Store:
        host, _, port = address.rpartition(":")
        try:
            with socket.socket(type=socket.SOCK_DGRAM) as probe:
                probe.connect((host, int(port)))  # sends nothing; it only picks the route
                os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_with(probe.getsockname()[0]))
            # Left to itself, the store would listen on every interface.
            listener = socket.create_server((host, int(port))).detach() if self.rank == 0 else None
            return distributed.TCPStore(
                host, int(port), self.size, self.rank == 0, timeout, master_listen_fd=listener
            )
        except (OSError, ValueError, distributed.DistError) as error:
            raise ConfigError(
                f"The ranks could not meet at --dist-init-addr {address} ({error}). It must be a "
                "free HOST:PORT of node 0, and every node must start within --dist-timeout."
            ) from error


def _interface_with(address: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, held in interfaces if any(a.address == address for a in held))
