"""How the ranks of a torchrun job first find each other, and the addresses at which they can be reached."""

import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

from spd.comm.store import Placement, Store
from spd.comm.transport import RankFailure


def agree_on_attempt(store: Store, place: Placement, seconds: float) -> str:
    """Returns a name for this attempt at the job, once every rank has it. No earlier attempt has had that name.

    torchrun's store outlives restarts, and its count of them differs between nodes. So every rank posts a random word,
    and rank 0 answers with the words that it has seen. An answer that lacks a rank's own word is an old one.
    """
    word, deadline = secrets.token_hex(8), time.monotonic() + seconds
    others = range(1, place.size)
    store.put(f"word/{place.rank}", word)
    while True:
        if place.rank == 0:
            store.put("words", [word, *(store.get(f"word/{rank}") for rank in others)])
            if not (missing := [rank for rank in others if store.get(f"heard/{rank}") != word]):
                store.put("agreed", word)
                return word
        else:
            words = store.get("words") or []
            missing = [0]
            if words[place.rank : place.rank + 1] == [word]:
                store.put(f"heard/{place.rank}", words[0])
                if store.get("agreed") == words[0]:
                    return words[0]
                missing = [rank for rank in others if store.get(f"heard/{rank}") != words[0]] or [0]
        if time.monotonic() > deadline:
            raise RankFailure(
                f"rank {missing[0]} did not start within {seconds:g} s. Check its node's log. "
                "If it is only slow, raise pipeline.timeout"
            )
        time.sleep(0.01)


def own_address(gather: Callable[[Any], list[Any]]) -> str:
    """Returns the address at which the other nodes can reach this one. Every rank must call it.

    The host's name will not do, because many systems map it to a loopback address. On the master's own node, so may
    MASTER_ADDR. That node takes the address from which it would reach another one.
    """
    own = _address_towards(os.environ["MASTER_ADDR"])
    outside = [address for address in gather(own) if not ipaddress.ip_address(address).is_loopback]
    return _address_towards(outside[0]) if outside and ipaddress.ip_address(own).is_loopback else own


def _address_towards(host: str) -> str:
    family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # This only looks up the route. It sends nothing.
        return probe.getsockname()[0]
