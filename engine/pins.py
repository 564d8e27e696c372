"""Which backend made which state: in memory, and in the store for restarts, workers and replicas."""

import time
from collections.abc import Sequence

from cachetools import LRUCache

from proberoute.store.database import StoreError
from proberoute.store.retention import DAY_S, PIN_DAYS
from proberoute.store.store import Store

ENTRIES, _MISSES = 40_000, 4000


class Pins:
    """Memory has two generations, and drops the older whole. That takes a quarter of a TTLCache's room."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._young: dict[int, str] = {}
        self._old: dict[int, str] = {}
        self._born = time.monotonic()
        self._waited_for: LRUCache[int, bool] = LRUCache(_MISSES)

    def __setitem__(self, key: int, origin: str) -> None:
        if len(self._young) >= ENTRIES or time.monotonic() - self._born > PIN_DAYS * DAY_S / 2:
            self._old, self._young, self._born = self._young, {}, time.monotonic()
        self._young[key] = origin
        self._store.add_pin(f"{key:x}", origin)

    def get(self, key: int) -> str | None:
        """From memory alone; `fetch` first."""
        if key not in self._young and key in self._old:
            self[key] = self._old[key]  # a conversation in use stays
        return self._young.get(key)

    async def fetch(self, keys: Sequence[int], patience_s: float = 0) -> bool:
        """Bring these into memory, waiting a little for any of them. False if the store failed."""
        missing = [key for key in keys if not self.get(key)]
        if not missing or (patience_s and missing[0] != keys[0]):
            return True
        if self._waited_for.get(missing[0]):  # made elsewhere, so it must not delay every turn
            patience_s = 0
        try:
            found = await self._store.find_pins([f"{key:x}" for key in missing], patience_s)
        except StoreError:
            return False
        if patience_s and not found:
            self._waited_for[missing[0]] = True
        for key, origin in found.items():
            self[int(key, 16)] = origin
        return True
