"""Numbered places in a cache, such as blocks, which sequences share and which outlive their last user."""

from collections import OrderedDict
from collections.abc import Callable, Hashable


class Pool:
    """Counts each place's users. A place with a key stays findable while it is *idle*, until its room is needed.

    The place that has been idle longest is evicted first. On a CPU a place takes memory only once it has been written,
    so one that was never used is taken only while fewer than `kept` places are idle.
    """

    def __init__(self, places: range, kept: int, on_emptied: Callable[[int], None] | None = None) -> None:
        """`on_emptied` is called with a place whose content is given up."""
        self.available = len(places)  # how many have no user
        self.users: dict[int, int] = {}
        self._unused, self._kept, self._on_emptied = places, kept, on_emptied
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._places: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self.find = self._places.get

    def take(self) -> int:
        """Returns an empty place, with one user. The caller must know that one is available."""
        if not self._empty and self._idle and (len(self._idle) >= self._kept or not self._unused):
            self.forget(next(iter(self._idle)))
        if self._empty:
            place = self._empty.pop()
        else:
            place, self._unused = self._unused[0], self._unused[1:]
        self.users[place] = 1
        self.available -= 1
        return place

    def hold(self, place: int) -> None:
        """Adds a user to a place that `find` has returned."""
        if place not in self.users:
            del self._idle[place]
            self.available -= 1
        self.users[place] = self.users.get(place, 0) + 1

    def release(self, place: int) -> None:
        if self.users[place] > 1:
            self.users[place] -= 1
            return
        del self.users[place]
        self.available += 1
        if place in self._keys:
            self._idle[place] = None
        else:
            self._discard(place)

    def publish(self, place: int, key: Hashable) -> None:
        """Makes a place that is in use findable by `key`. An earlier place with that key is forgotten."""
        if (earlier := self._places.get(key)) is not None:
            self.forget(earlier)
        self._places[key], self._keys[place] = place, key

    def forget(self, place: int) -> None:
        """Takes away the place's key, if it has one. Its users keep it."""
        if place in self._keys:
            del self._places[self._keys.pop(place)]
        if place in self._idle:
            del self._idle[place]
            self._discard(place)

    def forget_all(self) -> None:
        for place in list(self._keys):
            self.forget(place)

    def _discard(self, place: int) -> None:
        self._empty.append(place)
        if self._on_emptied:
            self._on_emptied(place)
