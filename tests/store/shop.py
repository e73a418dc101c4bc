"""An application that runs on the released paceq and on this one. `python shop.py COMMAND` produces its work."""

import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import dramatiq

import paceq

dramatiq.set_broker(paceq.Broker())

DOCUMENT = "A line of the report. " * 1000

tenants = paceq.Limit("tenants", concurrency=1, key=lambda order: order.tenant)
tokens = paceq.Limit("tokens", rate="1000/s", burst=100, cost=lambda order: order.size)
daily = paceq.Limit("daily", rate="2/day", burst=2)


@dataclass
class Order:
    tenant: str
    size: int
    day: date


def note(*words):
    with open("calls", "a") as calls:
        calls.write(json.dumps(words) + "\n")


@paceq.job(max_retries=0)
def double(number: int) -> int:
    """While the file `broken` exists, it fails on 3. While `slow` does, it hangs on 7."""
    note("double", number)
    if number == 3 and Path("broken").exists():
        raise ValueError("three")
    while number == 7 and Path("slow").exists():
        time.sleep(0.01)
    return 2 * number


@paceq.job(limits=[tenants, tokens])
def ship(order: Order) -> date:
    return order.day + timedelta(days=order.size)


@paceq.job(unique=True)
def reindex(shop: int) -> int:
    return shop


@paceq.job(limits=[daily])
def bill() -> None:
    pass


@paceq.job(queue_name="mail")
def report() -> list[int]:
    return list(paceq.Batch(paceq.current().batch).values())


@paceq.job(min_backoff=1500, max_backoff=1500)
def flaky() -> int:
    assert paceq.current().attempt > 1
    return paceq.current().attempt


@paceq.job(cron="0 0 1 1 *")
def yearly() -> None:
    pass


@dramatiq.actor(store_results=True)
def plain(text):
    return text.upper()


@paceq.job(concurrency=2, rate="200/s")
def paced(number: int) -> None:
    started = time.time()
    time.sleep(0.005)
    note("paced", number, started, time.time(), os.environ.get("RELEASE", "new"))


@paceq.job
def repeat(text: str, times: int = 2) -> str:
    return text * times


@paceq.job(queue_name="archive")
def archive(text: str) -> str:
    return text.upper()


def store_everything():
    """Leave every kind of record behind, print the jobs' ids, and die with a job running."""
    sent = {}
    Path("broken").touch()
    Path("slow").touch()
    worker = paceq.Worker()
    worker.start()
    sent["succeeded"], sent["failed"] = double.send(1), double.send(3)
    double.submit(range(5), name="failing").wait(60)
    for message in (bill.send(), bill.send(), sent["succeeded"], sent["failed"]):
        with suppress(paceq.JobFailed):
            paceq.result(message, 60)
    sent["running"], sent["retrying"] = double.send(7), flaky.send()
    while [paceq.status(sent[name].message_id).state for name in ("running", "retrying")] != ["running", "delayed"]:
        time.sleep(0.01)
    worker.slots.pause()
    time.sleep(0.2)

    sent["waiting"], sent["cancelled"] = double.send(10), double.send(11)
    paceq.cancel(sent["cancelled"].message_id)
    sent["delayed"] = double.send_with_options(args=(12,), delay=1500, priority=-1)
    sent["limited"], sent["unique"] = ship.send(Order("acme", 2, date(2024, 2, 28))), reindex.send(5)
    sent["over budget"], sent["plain"] = bill.send(), plain.send("abc")
    sent["piped"] = (double.message(20) | double.message()).run().messages[-1]
    double.submit([30, 31], name="waiting", rate="100/s", on_done=sent.setdefault("callback", report.message()))
    with suppress(ZeroDivisionError):
        double.submit((40 // number for number in (2, 1, 0)), name="incomplete")
    tenants.set(key="acme", concurrency=2)
    tokens.set(rate="500/s")
    double.broker.store.pause_queue("mail", True)
    print(json.dumps({name: message.message_id for name, message in sent.items()}), flush=True)
    os._exit(0)


def exchange_documents():
    """Send large arguments, get large values from small ones, and check what comes back."""
    assert paceq.result(repeat.send(DOCUMENT), 60) == DOCUMENT * 2
    assert paceq.result(repeat.send("ab", 5000), 60) == "ab" * 5000
    assert list(repeat.map([DOCUMENT])) == list(repeat.submit([DOCUMENT]).values()) == [DOCUMENT * 2]


def store_documents():
    """Leave large payloads behind, waiting and finished, and print the id of the waiting job."""
    repeat.submit([DOCUMENT], name="finished").wait(60)
    repeat.broker.store.pause_queue("archive", True)
    archive.submit([DOCUMENT], name="archived")
    print(archive.send(DOCUMENT).message_id)


def send_until_told(first):
    """Send jobs and batches until the file `enough-FIRST` exists, and print how many calls of `paced` that makes."""
    number = first
    while not Path(f"enough-{first}").exists():
        exchange_documents()
        paced.send(number)
        paced.submit([number + 1, number + 2])
        number += 3
        time.sleep(0.05)
    print(number - first)


if __name__ == "__main__":
    if sys.argv[1] == "store":
        store_everything()
    elif sys.argv[1] == "exchange":
        exchange_documents()
    elif sys.argv[1] == "archive":
        store_documents()
    elif sys.argv[1] == "send":
        send_until_told(int(sys.argv[2]))
    else:
        print(paceq.run(double, range(5), name="five", return_exceptions=True))
