"""The transport between CPU ranks on one host.

Gloo hands every transfer to a helper thread. When all cores are computing, that thread has no core to run on, and a
tick loses a millisecond or more. Here each rank reads and writes Unix sockets itself.
"""

import ctypes
import os
import select
import socket
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from spd.comm.distributed import GlooTransport
from spd.comm.store import Placement, Store
from spd.comm.transport import PeerLost, Transfers

MESSAGES, TENSORS = range(2)
# Waking a sleeping core slows both sender and receiver, so a rank with its own core polls this long before it blocks.
SPIN_SECONDS = 0.05


class Lane:
    """An ordered byte stream to and from one peer. A background thread sends what the socket cannot take at once."""

    def __init__(self, connection: socket.socket, peer: int, spin_seconds: float = 0.0) -> None:
        self._socket, self._peer, self._spin_seconds = connection, peer, spin_seconds
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._overflow = ThreadPoolExecutor(1)
        self._latest: Future[None] | None = None

    def write(self, data: memoryview) -> None:
        if self._latest is None or self._latest.done():
            try:
                data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                pass
            except OSError as error:
                raise PeerLost(self._peer) from error
        if data:
            self._latest = self._overflow.submit(self._socket.sendall, data)

    def flush(self) -> None:
        if self._latest and self._latest.exception():
            raise PeerLost(self._peer)

    def read(self, into: memoryview) -> None:
        deadline = time.perf_counter() + self._spin_seconds
        while time.perf_counter() < deadline and not self._readable.poll(0):
            os.sched_yield()
        while into:
            try:
                count = self._socket.recv_into(into, 0, socket.MSG_WAITALL)
            except OSError as error:
                raise PeerLost(self._peer) from error
            if count == 0:
                raise PeerLost(self._peer)
            into = into[count:]

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This also interrupts a send that is blocked on a hung peer.
        self._overflow.shutdown(cancel_futures=True)
        self._socket.close()


def _bytes_of(tensor: Tensor) -> memoryview:
    """PyTorch's own views cost three calls, which adds up over a token's collectives."""
    assert tensor.is_contiguous() and tensor.is_cpu
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


class SocketTransport(GlooTransport):
    """Sends messages and tensors over Unix sockets. Gloo is still used for the all-reduce in `add_up`."""

    name = "Gloo and Unix sockets"

    def __init__(self, store: Store, place: Placement, gather: Callable[[Any], list[Any]], polls: bool = False) -> None:
        """Connects to every other rank. Set `polls` to busy-wait for data, if each rank has cores of its own."""
        super().__init__(store, place)
        self._lanes: dict[tuple[int, int], Lane] = {}
        spin = SPIN_SECONDS if polls else 0.0
        # The folder is private to the user. It is in /tmp because TMPDIR may be too long for a socket's address.
        with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(Path(folder, "rank")))
            listener.listen(2 * place.size)
            for peer, address in enumerate(gather(listener.getsockname())[: place.rank]):
                for kind in (MESSAGES, TENSORS):
                    connection = socket.socket(socket.AF_UNIX)
                    connection.connect(address)
                    connection.sendall((2 * place.rank + kind).to_bytes(4))
                    self._lanes[peer, kind] = Lane(connection, peer, spin)
            gather(None)  # After this barrier every peer has connected, so `accept` cannot hang.
            while len(self._lanes) < 2 * (place.size - 1):
                connection = listener.accept()[0]
                peer, kind = divmod(int.from_bytes(connection.recv(4, socket.MSG_WAITALL)), 2)
                self._lanes[peer, kind] = Lane(connection, peer, spin)

    def post(self, peer: int, message: bytes) -> None:
        self._lanes[peer, MESSAGES].write(memoryview(len(message).to_bytes(4) + message))

    def take(self, peer: int) -> bytes:
        length = bytearray(4)
        self._lanes[peer, MESSAGES].read(memoryview(length))
        message = bytearray(int.from_bytes(length))
        self._lanes[peer, MESSAGES].read(memoryview(message))
        return bytes(message)

    def exchange(self, sends: Transfers = (), receives: Transfers = ()) -> None:
        for peer, tensor in sends:
            self._lanes[peer, TENSORS].write(_bytes_of(tensor))
        for peer, tensor in receives:
            self._lanes[peer, TENSORS].read(_bytes_of(tensor))
        for peer, _ in sends:
            self._lanes[peer, TENSORS].flush()

    def close(self, failed: bool = False) -> None:
        for lane in self._lanes.values():
            if not failed:
                lane.flush()
            lane.close()
        super().close(failed)
