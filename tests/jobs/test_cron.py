from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceq.errors import InvalidInput
from paceq.options.cron import Cron

NEW_YORK = "America/New_York"
LORD_HOWE = "Australia/Lord_Howe"  # Its clocks move by half an hour.


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("expression", "zone", "times"),
    [
        ("30 9 * * MON-FRI", "UTC", "2024-03-01T09:30Z 2024-03-04T09:30Z"),
        ("@daily", "Asia/Kolkata", "2024-03-01T12:00Z 2024-03-02T00:00+05:30"),
        ("*/20 * * * * *", "UTC", "2024-03-01T00:00:19.9Z 2024-03-01T00:00:20Z 2024-03-01T00:00:40Z"),
        ("0 0 29 2 *", "UTC", "2024-02-29T00:00Z 2028-02-29T00:00Z"),
        # A set time that is skipped is due as the gap ends, once.
        ("0,30 2 * * *", NEW_YORK, "2024-03-10T00:00-05:00 2024-03-10T03:00-04:00 2024-03-11T02:00-04:00"),
        ("15 30 2 * * *", NEW_YORK, "2024-03-10T01:59:59-05:00 2024-03-10T03:00-04:00 2024-03-11T02:30:15-04:00"),
        ("15 2 * * *", LORD_HOWE, "2024-10-06T00:00+10:30 2024-10-06T02:30+11:00 2024-10-07T02:15+11:00"),
        # A set time that is repeated is due the first time round, even when asked during the second.
        ("30 1 * * *", NEW_YORK, "2024-11-03T00:00-04:00 2024-11-03T01:30-04:00 2024-11-04T01:30-05:00"),
        ("30 1 * * *", NEW_YORK, "2024-11-03T01:10-05:00 2024-11-04T01:30-05:00"),
        # A wildcard goes by what the clock shows.
        ("30 * * * *", NEW_YORK, "2024-11-03T01:00-04:00 2024-11-03T01:30-04:00 2024-11-03T01:30-05:00"),
        ("30 * * * *", NEW_YORK, "2024-03-10T01:30-05:00 2024-03-10T03:30-04:00"),
        ("*/30 2 * * *", NEW_YORK, "2024-03-10T00:00-05:00 2024-03-11T02:00-04:00"),
        ("0 */2 * * SUN", "America/Santiago", "2024-09-07T21:30-04:00 2024-09-08T02:00-03:00"),  # No midnight.
        ("*/30 1 3 11 *", NEW_YORK, "2024-11-03T01:30-04:00 2024-11-03T01:00-05:00"),
    ],
)
def test_due_times(expression, zone, times):
    cron = Cron(expression, zone)
    times = [at(text) for text in times.split()]
    assert [cron.next_after(each) for each in times[:-1]] == times[1:]


def test_missed_runs_collapse_into_the_last():
    start, end = at("2023-01-01T00:00Z"), at("2024-01-01T00:00Z")
    assert Cron("* * * * * *").latest(start, end + 0.5) == end
    assert Cron("@monthly").latest(start, end) == end
    assert Cron("@monthly").latest(start, end - 0.5) == at("2023-12-01T00:00Z")
    assert Cron("@yearly").latest(start, end - 1) is None
    assert Cron("* * * * *").latest(end, start) is None


@pytest.mark.parametrize("expression", ["", "often", "61 * * * *", "* * * *", "0 0 31 2 *", "0 0 */20 * 1#5", None])
def test_bad_expression(expression):
    with pytest.raises(InvalidInput, match="is not a schedule"):
        Cron(expression)


@pytest.mark.parametrize("zone", ["", "Mars/Olympus", "Europe", "../x", None])
def test_bad_zone(zone):
    with pytest.raises(InvalidInput, match="time zone"):
        Cron("* * * * *", zone)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(
        [
            (NEW_YORK, "2024-03-10T07:00Z"),
            (NEW_YORK, "2024-11-03T06:00Z"),
            (LORD_HOWE, "2024-04-06T15:00Z"),
            (LORD_HOWE, "2024-10-05T15:30Z"),
        ]
    ),
    st.sampled_from([("0", {0}), ("15,45", {15, 45}), ("*/20", {0, 20, 40})]),
    st.sampled_from([("1", {1}), ("2", {2}), ("1-3", {1, 2, 3}), ("*/2", range(0, 24, 2)), ("*", range(24))]),
    st.integers(-120, 90),
    st.integers(0, 240),
)
def test_agrees_with_watching_the_clock_minute_by_minute(change, minute, hour, start, length):
    zone, moment = change[0], int(at(change[1]))

    def shown(timestamp):
        return timestamp + int(datetime.fromtimestamp(timestamp, ZoneInfo(zone)).utcoffset().total_seconds())

    after, until = moment + start * 60, moment + (start + length) * 60
    expected, reached = [], shown(moment - 3 * 3600)
    for now in range(moment - 3 * 3600, until + 1, 60):
        walls = [shown(now)] if "*" in minute[0] + hour[0] else range(reached + 60, shown(now) + 1, 60)
        reached = max(reached, shown(now))
        if now > after and any(wall // 60 % 60 in minute[1] and wall // 3600 % 24 in hour[1] for wall in walls):
            expected.append(now)

    cron = Cron(f"{minute[0]} {hour[0]} * * *", zone)
    assert [cron.next_after(each) for each in [after, *expected][:-1]] == expected
    assert cron.latest(after, until) == (expected[-1] if expected else None)
