"""What each page reads. A page returns its template's name and that template's variables."""

from collections.abc import Callable
from typing import Any

from paceq.errors import NotFound
from paceq.inspection import BatchStatus, History, Inspector
from paceq.inspection.ids import split_item_id
from paceq.units import parse_count, parse_duration
from paceq_dashboard import figures

Query = dict[str, str]
Page = tuple[str, dict[str, Any]]

_CHARTED_LIMITS = 6  # The most limits that get charts on the page of all limits. Busy ones come first.


def _history(inspector: Inspector, query: Query, **which: str) -> History:
    return inspector.history(seconds=parse_duration(query.get("span", "15min"), "span"), **which)


def overview(inspector: Inspector, query: Query) -> Page:
    history = _history(inspector, query)
    charts = [figures.outcomes(history), figures.running(history)]
    return "overview", {"fleet": inspector.overview(ended=3), "charts": charts}


def batches(inspector: Inspector, query: Query) -> Page:
    ended = parse_count(query.get("ended", 50), "ended")
    return "batches", {"batches": inspector.batches(ended), "ended": ended}


def status(inspector: Inspector, query: Query) -> Page:
    found = inspector.find(query.get("id", "").strip())
    if isinstance(found, BatchStatus):
        return "batch", {"batch": found, "groups": inspector.failure_groups(found.id) if found.failed else []}
    item = split_item_id(found.id)
    return "single", {"job": found, "value": repr(found.value), "batch_id": item and item[0]}


def jobs(inspector: Inspector, query: Query) -> Page:
    return "jobs", {"jobs": inspector.jobs()}


def job(inspector: Inspector, query: Query) -> Page:
    name = query.get("name", "")
    history = _history(inspector, query, job=name)
    found = next((each for each in inspector.jobs() if each.name == name), None)
    charts = [figures.running(history), *figures.of_work(history)]
    return "job", {"name": name, "job": found, "history": history, "charts": charts}


def limits(inspector: Inspector, query: Query) -> Page:
    found = inspector.limits()
    bounded = [limit for limit in found if limit.bounds.rate or limit.bounds.concurrency]
    charts = [
        chart
        for limit in sorted(bounded, key=lambda limit: not limit.waiting + limit.running)[:_CHARTED_LIMITS]
        for chart in figures.of_use(limit, _history(inspector, query, limit=limit.name), named=True)
    ]
    return "limits", {"limits": sorted(found, key=lambda limit: limit not in bounded), "charts": charts}


def limit(inspector: Inspector, query: Query) -> Page:
    name = query.get("name", "")
    found = next((each for each in inspector.limits() if each.name == name), None)
    if found is None:
        raise NotFound(f"no running worker or unfinished job has a limit named {name!r}")
    history = _history(inspector, query, limit=name)
    charts = [*figures.of_use(found, history), *figures.of_work(history)]
    return "limit", {"limit": found, "history": history, "charts": charts}


def workers(inspector: Inspector, query: Query) -> Page:
    return "workers", {"workers": inspector.workers()}


def failures(inspector: Inspector, query: Query) -> Page:
    actor = query.get("actor") or None
    groups = [group for group in inspector.failure_groups() if actor in (None, group.actor)]
    page = inspector.failed(actor, count=25, cursor=query.get("cursor"))
    return "failures", {"groups": groups, "page": page, "actor": actor}


# The function of each path. Names and ids go in the query, since they may hold slashes or be "..".
PAGES: dict[str, Callable[[Inspector, Query], Page]] = {
    "": overview,
    **{page.__name__: page for page in (batches, status, jobs, job, limits, limit, workers, failures)},
}
