"""What planning found out in earlier runs, so that a warm start neither probes an op nor tries its lowering out."""

import contextlib
import pickle
from pathlib import Path
from typing import Any

from torch_pjrt._cache import Cache
from torch_pjrt._runtime import client, disk_cache, settings

MOST_PLANS = 16384


class KnownPlans:
    """One entry of the disk cache, which is read at the first question and written at exit."""

    def __init__(self) -> None:
        self._entry: Path | None = None
        self._stored: dict[str, bytes] = {}
        self._used: dict[str, bytes] = {}
        self._has_news = False

    def get(self, name: str) -> Any:
        if settings.cache_folder is None:
            return None
        if self._entry is None or self._entry.parent != settings.cache_folder:
            self._entry = disk_cache.entry_for("plans", {}, client.devices()[:1])
            self._stored = disk_cache.read(self._entry) or {}
        if name not in self._stored:
            return None
        self._note_use(name, self._stored[name])
        return pickle.loads(self._stored[name])

    def put(self, name: str, facts: Any) -> None:
        if self._entry is not None:
            with contextlib.suppress(pickle.PicklingError):
                self._note_use(name, pickle.dumps(facts))
                self._has_news = True

    def save(self) -> None:
        if self._entry is not None and self._has_news:
            merged = Cache[str, bytes](MOST_PLANS)  # with what other processes have written meanwhile
            for name, facts in (*(disk_cache.read(self._entry) or {}).items(), *self._used.items()):
                merged.put(name, facts)
            disk_cache.write(self._entry, lambda: dict(merged))
            self._has_news = False

    def _note_use(self, name: str, facts: bytes) -> None:
        if len(self._used) < MOST_PLANS:
            self._used[name] = facts


known_plans = KnownPlans()
