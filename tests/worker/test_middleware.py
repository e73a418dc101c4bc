"""What Dramatiq middleware sees of a job, and what subclasses of the stock middleware can change."""

import copy
import pickle
import subprocess
import threading
import time
import uuid
from datetime import date

import dramatiq
import pytest
from dramatiq.middleware import CurrentMessage, Shutdown, ShutdownNotifications, TimeLimit
from dramatiq.results import ResultMissing, ResultTimeout

import paceq
from commands import finish


def replace(broker, stock, own):
    broker.middleware[:] = [own if type(each) is stock else each for each in broker.middleware]


def nap(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(0.01)
    return "woke"


def test_a_time_limit_that_overrides_one_hook_harms_no_idle_slot_or_later_job(broker):
    class Noting(TimeLimit):
        def before_process_message(self, broker, message):
            super().before_process_message(broker, message)

    replace(broker, TimeLimit, Noting(interval=10))
    job = paceq.job(nap, max_retries=0)
    with paceq.Worker(concurrency=1):
        assert paceq.result(job.send_with_options(args=(0,), time_limit=200), 20) == "woke"
        time.sleep(0.4)
        assert paceq.result(job.send(0), 20) == "woke"
        with pytest.raises(paceq.JobFailed, match=r"its timeout of 0\.1 s"):
            paceq.result(job.send_with_options(args=(60,), time_limit=100), 20)


def test_a_time_limit_subclass_chooses_each_jobs_limit(broker):
    class ByArgument(TimeLimit):
        def before_process_message(self, broker, message):
            if message.args[0] > 1:
                self.manager.add_timeout(threading.get_ident(), 100)

    replace(broker, TimeLimit, ByArgument(time_limit=50))
    job = paceq.job(nap, max_retries=0)
    with paceq.Worker(concurrency=1):
        with pytest.raises(paceq.JobFailed, match=r"its timeout of 0\.1 s"):
            paceq.result(job.send(60), 20)
        assert paceq.result(job.send(0.4), 20) == "woke"


def test_a_shutdown_notifications_subclass_chooses_who_is_told(broker):
    class ByArgument(ShutdownNotifications):
        def should_notify(self, actor, message):
            return message.args == ("tell",)

    replace(broker, ShutdownNotifications, ByArgument())
    together, told, ends = threading.Barrier(3), threading.Event(), {}

    @paceq.job
    def work(name):
        try:
            together.wait()
            while not told.is_set():
                time.sleep(0.01)
            ends[name] = nap(0.1)
        except Shutdown:
            ends[name] = "told"
            told.set()

    with paceq.Worker(shutdown_timeout=5):
        work.send("tell"), work.send("leave")
        together.wait(60)
    assert ends == {"tell": "told", "leave": "woke"}


def test_a_hook_gets_a_message_of_dramatiqs_form(broker):
    seen = []

    class Keeping(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            seen.append(message)

    broker.add_middleware(Keeping())
    with paceq.Worker():
        paceq.result(sent := paceq.job(nap).send(0), 60)
    (message,), stock = seen, dramatiq.MessageProxy(sent)
    assert (repr(message), str(message), message.asdict()) == (repr(stock), str(stock), stock.asdict())
    assert message == sent and message == stock and message != sent.copy(args=(1,))
    assert copy.copy(message) == copy.deepcopy(message) == pickle.loads(pickle.dumps(message)) == sent


def test_each_item_has_a_uuid_as_its_message_id_which_its_retries_keep(broker):
    broker.add_middleware(CurrentMessage())
    ids = []

    @paceq.job(min_backoff=1)
    def work(item):
        ids.append(uuid.UUID(CurrentMessage.get_current_message().message_id))
        assert paceq.current().attempt == 2
        return paceq.current().id

    with paceq.Worker():
        for _ in range(2):
            batch = work.submit(["a", "b"], name="again")
            assert list(batch.values()) == ["again:0", "again:1"]
            batch.delete()
    assert [ids.count(each) for each in set(ids)] == [2] * 4


def test_a_hook_can_encode_a_message_whose_arguments_paceq_converts(broker):
    encoded = []

    class Storing(dramatiq.Middleware):
        def after_enqueue(self, broker, message, delay):
            encoded.append(message.encode())

    broker.add_middleware(Storing())
    sent = paceq.job(lambda day: None).send(date(2027, 1, 2))
    assert [dramatiq.Message.decode(each) for each in encoded] == [sent.copy(args=("2027-01-02",))]


def test_waiting_for_a_result_that_is_not_stored_ends(broker):
    with paceq.Worker():
        message = paceq.job(nap, store_results=False).send(0.1)
        with pytest.raises(ResultTimeout):
            message.get_result(block=True)
        with pytest.raises(ResultMissing):
            message.get_result()


POOLED = """
import copy, math, multiprocessing, paceq

@paceq.job(rate="1/s")
def double(number):
    return number * 2

root = paceq.job(math.sqrt)

if __name__ == "__main__":
    assert copy.deepcopy(double) is double
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(double, [1, 2]), pool.map(root, [9]))
"""


def test_a_job_is_pickled_by_name_as_a_function_is(broker, spawn, tmp_path):
    (tmp_path / "pooled.py").write_text(POOLED)
    assert finish(spawn("pooled.py", stdout=subprocess.PIPE)).out == "[2, 4] [3.0]\n" * 2
    with pytest.raises(pickle.PicklingError, match="is not a global of any module"):
        pickle.dumps(paceq.job(lambda: None))


def test_middleware_added_to_dramatiqs_defaults_hears_of_sends(broker, spawn):
    program = """
import dramatiq
class Hearing(dramatiq.Middleware):
    def after_enqueue(self, broker, message, delay):
        print("heard")
dramatiq.middleware.default_middleware.append(Hearing)
import paceq
paceq.job(print).send()
"""
    assert finish(spawn("-c", program, stdout=subprocess.PIPE)).out == "heard\n"


ADMIN = """
import datetime, logging, django, paceq
from django.conf import settings
from django.core.management import call_command

logging.basicConfig(level="CRITICAL")
middleware = ["dramatiq.middleware.Retries", "django_dramatiq.middleware.AdminMiddleware"]
settings.configure(
    INSTALLED_APPS=["django_dramatiq"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db", "OPTIONS": {"timeout": 60}}},
    DRAMATIQ_BROKER={"BROKER": "paceq.Broker", "MIDDLEWARE": middleware},
)
django.setup()
call_command("migrate", verbosity=0)
from django_dramatiq.models import Task

@paceq.job(max_retries=0)
def year(day: datetime.date):
    assert day.year > 2025
    return day.year

single = year.send(datetime.date(2027, 1, 2))
batch = year.submit(["2026-01-01", "2025-01-01"])
with paceq.Worker(concurrency=1):
    paceq.result(single), batch.wait()
print(sorted((task.message.args[0], task.status) for task in Task.tasks.all()))
batch.delete()
"""


def test_django_dramatiqs_admin_records_items_and_converted_arguments(broker, spawn):
    done = finish(spawn("-c", ADMIN, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
    assert done == (0, "[('2025-01-01', 'failed'), ('2026-01-01', 'done'), ('2027-01-02', 'done')]\n", "")


@pytest.mark.parametrize("name", ["started", "retry", "plan", "entry", "id", "attempt", "outbox", "stopping"])
def test_a_hook_may_keep_any_attribute_of_its_own_on_the_message(broker, name):
    seen = []

    class Noting(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            setattr(message, name, "mine")

        def after_process_message(self, broker, message, *, result=None, exception=None):
            seen.append(getattr(message, name))

    broker.add_middleware(Noting())
    job = paceq.job(lambda: paceq.current().attempt, actor_name="work")
    with paceq.Worker(shutdown_timeout=1):
        assert paceq.result(job.send(), 10) == 1
    assert seen == ["mine"]


def test_a_hook_may_replace_the_arguments(broker):
    class Doubling(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            message.args = (message.args[0] * 2,)

    broker.add_middleware(Doubling())
    with paceq.Worker():
        assert list(paceq.job(lambda n: n, actor_name="echo").map([1, 2])) == [2, 4]
