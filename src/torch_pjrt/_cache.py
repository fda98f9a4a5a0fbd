"""The one bounded cache."""

import contextlib
from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(OrderedDict[K, V]):
    """Keeps the `limit` entries that were put or found last. Threads may share it without a lock."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def find(self, key: K) -> V | None:
        value = self.get(key)
        if value is not None:
            try:  # noqa: SIM105 (this is on the path of every cut)
                self.move_to_end(key)
            except KeyError:
                pass
        return value

    def put(self, key: K, value: V) -> V:
        self[key] = value
        with contextlib.suppress(KeyError):
            self.move_to_end(key)
            while len(self) > self.limit:
                self.popitem(last=False)
        return value

    def drop_oldest(self, count: int) -> None:
        with contextlib.suppress(KeyError):
            for _ in range(count):
                self.popitem(last=False)
