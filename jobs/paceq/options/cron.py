"""When a cron schedule is due."""

import bisect
import math
import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from paceq.errors import InvalidInput

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_EPOCH = datetime(1970, 1, 1)
_DAY = 86400


class Cron:
    """A schedule of five fields, or six with seconds first, in an IANA time zone.

    When clocks change, a schedule with set times of day runs once for each: a time that is skipped is due as the gap
    ends, and a time that is repeated is due the first time round. A schedule whose minute or hour starts with `*`
    goes by what the clock shows: it runs in both passes of a repeated hour, and makes up for no skipped one.

    >>> Cron("30 9 * * MON-FRI", "Europe/Kyiv").next_after(1704067200)
    1704094200.0
    """

    def __init__(self, expression: str, timezone: str = "UTC") -> None:
        from cronsim import CronSim, CronSimError

        self.expression = expression
        self.timezone = timezone
        try:
            self._zone = ZoneInfo(timezone)
        except (KeyError, ValueError, TypeError, OSError):
            raise InvalidInput(f"time zone {timezone!r} is unknown; write it like 'UTC' or 'Europe/Kyiv'") from None
        self._fields = _SHORTHANDS.get(str(expression).strip(), str(expression))
        try:
            next(CronSim(self._fields, _EPOCH + timedelta(seconds=time.time())))
        except (CronSimError, StopIteration, TypeError, ValueError) as error:
            raise InvalidInput(
                f"cron {expression!r} is not a schedule ({str(error).lower() or 'it is never due'}); "
                "write minute, hour, day, month and weekday, like '30 9 * * MON-FRI'"
            ) from None
        self._has_set_times = not any(field.startswith("*") for field in self._fields.split()[-5:-3])

    def __repr__(self) -> str:
        return f"Cron({self.expression!r}, {self.timezone!r})"

    def next_after(self, timestamp: float) -> float:
        """Return the first due time later than `timestamp`."""
        start = math.floor(timestamp) + 1
        if self._has_set_times:
            # The first time of day that the clock has yet to reach: it may have been further before it was put back.
            wall = start + self._offset(start - 1)
            if change := self._change(start - _DAY, start - 1):
                wall = max(wall, change + self._offset(change - 1))
            return float(self._first_showing(self._first_match(wall)))
        while True:
            offset = self._offset(start)
            due = self._first_match(start + offset) - offset
            change = self._change(start, due)
            if change is None:
                return float(due)
            start = change

    def latest(self, after: float, until: float) -> float | None:
        """Return the last due time later than `after` and no later than `until`, so missed runs collapse into one."""
        due = self.next_after(after)
        if due > until:
            return None
        # Bisects with `next_after`, so the two always agree: 25 steps for a year. Nothing is due in (high, until].
        high = math.floor(until)
        while due < high:
            middle = (due + high) // 2
            following = self.next_after(middle)
            if following <= high:
                due = following
            else:
                high = int(middle)
        return due

    # A wall time is what the zone's clock shows, in seconds since it showed 1970. cronsim gets only those: given a
    # zone it can step backwards in a repeated hour, and treats six fields differently from five.

    def _first_match(self, wall: int) -> int:
        from cronsim import CronSim

        return int((next(CronSim(self._fields, _EPOCH + timedelta(seconds=wall - 1))) - _EPOCH).total_seconds())

    def _offset(self, timestamp: int) -> int:
        return int((datetime.fromtimestamp(timestamp, self._zone).utcoffset() or timedelta()).total_seconds())

    def _first_showing(self, wall: int) -> int:
        """Return when the clock first shows this time, or jumps past it."""
        moment = (_EPOCH + timedelta(seconds=wall)).replace(tzinfo=self._zone)
        first, second = int(moment.timestamp()), int(moment.replace(fold=1).timestamp())
        return self._change(second, first) or first

    def _change(self, start: int, end: int) -> int | None:
        """Return when the clocks first change, after `start` and no later than `end`."""
        offset = self._offset(start)
        for low in range(start, end, _DAY):
            seconds = range(low, min(low + _DAY, end) + 1)
            if self._offset(seconds[-1]) != offset:
                return seconds[bisect.bisect_left(seconds, True, key=lambda second: self._offset(second) != offset)]
        return None
