"""How `--retry-failed` takes successes from the runs that an unfinished run was going to replace."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from paceq.errors import EncodeError
from paceq.units import plural
from paceq_worker.runs.code.fingerprint import changed_part
from paceq_worker.runs.journal import Journal


class Fallback:
    """Copies successes into `journal` from the `earlier` ones, which are loaded and come latest first."""

    def __init__(self, journal: Journal, earlier: list[Journal]) -> None:
        self._journal, self._earlier = journal, earlier
        self._taken = Counter[Journal]()  # How many successes came from each.

    def fill(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yield the items. Before each, copy in an earlier success of an equal item at that index, if it needs one."""
        for index, item in enumerate(items):
            own = self._journal.get(index)
            if own is None or own.error:
                with suppress(EncodeError):
                    self._take(index, item)
            yield item

    def report(self) -> Iterator[str]:
        """Yield a line for each earlier run that results were taken from."""
        for earlier, count in list(self._taken.items()):
            changed = changed_part(earlier.state.code, self._journal.state.code or {})
            since = f"; the code has changed since, in {changed}" if changed else ""
            yield f"paceq: took {plural(count, 'result')} from the earlier run {earlier.id}{since}"

    def _take(self, index: int, item: Any) -> None:
        for earlier in self._earlier:
            row = earlier.get(index)
            if row and not row.error and row.is_for(item):
                self._journal.adopt(row)
                self._taken[earlier] += 1
                return
