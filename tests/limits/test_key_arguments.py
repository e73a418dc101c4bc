"""A key, a cost or `unique` sees the same arguments however a call spells them."""

import functools
import operator

import pytest

import paceq
from timing import Gauge


def work(text, tenant="free", *, model="small"):
    pass


SPELLINGS = [
    (("a",), {}),
    (("a", "free"), {}),
    (("a",), {"tenant": "free"}),
    (("a",), {"model": "small"}),
    ((), {"model": "small", "tenant": "free", "text": "a"}),
]


def joined(tenant, model, separator="/"):
    return tenant + separator + model


class ByTenant:
    def __call__(self, tenant):
        return tenant


def keys_of(function, job, calls):
    declared = paceq.job(job, actor_name="job", limits=[paceq.Limit("limit", concurrency=1, key=function)])
    return [declared.broker.prepare(declared.message(*args, **kwargs))[0].keys[0] for args, kwargs in calls]


@pytest.mark.parametrize(
    ("function", "key"),
    [
        (lambda tenant: tenant, "free"),
        (lambda tenant, text: tenant + text, "freea"),
        (lambda tenant="other": tenant, "free"),
        (lambda *, model: model, "small"),
        (lambda tenant, /: tenant, "free"),
        (lambda first: first, "a"),
        (lambda first, second: second, "free"),
        (lambda first, second="free": first + second, "afree"),
        (lambda first, model: first + model, "asmall"),
        (lambda first, suffix="!": first + suffix, "a!"),
        (lambda *args: "".join(args), "afree"),
        (lambda **kwargs: kwargs["tenant"], "free"),
        (lambda tenant, **_: tenant, "free"),
        (lambda *_, model: model, "small"),
        (lambda *args, **kwargs: args[0] + kwargs["tenant"] + kwargs["model"], "afreesmall"),
        (joined, "free/small"),
        (functools.partial(joined, separator="-"), "free-small"),
        (functools.partial(joined, model="fixed"), "free/fixed"),
        (functools.partial(joined, "fixed"), "fixed/small"),
        (ByTenant(), "free"),
        (str, "a"),
        (len, "1"),
        (str.upper, "A"),
        (operator.itemgetter(0), "a"),
    ],
)
def test_every_spelling_of_a_call_has_one_key(broker, function, key):
    assert keys_of(function, work, SPELLINGS * 2) == [key] * 10


def test_a_default_that_repeats_the_jobs_stands_for_its_argument(broker):
    assert keys_of(lambda first, second="free": second, work, [(("a", "acme"), {})]) == ["acme"]


def test_a_job_may_take_any_arguments(broker):
    def anything(*rows, **options):
        pass

    calls = [(("a",), {"tenant": "x"}), (("b", "c"), {"other": 1, "tenant": "y"})]
    assert keys_of(lambda tenant: tenant, anything, calls) == ["x", "y"]
    assert keys_of(lambda first: first, anything, calls) == ["a", "b"]
    assert keys_of(lambda rows: len(rows), anything, calls) == ["1", "2"]
    assert keys_of(lambda *args, **kwargs: args[-1] + kwargs["tenant"], anything, calls) == ["ax", "cy"]


def test_a_decorator_may_supply_arguments_of_its_own(broker):
    def query(connection, tenant):
        pass

    connected = functools.wraps(query)(lambda tenant: query(None, tenant))
    assert keys_of(lambda tenant: tenant, connected, [(("x",), {}), ((), {"tenant": "y"})]) == ["x", "y"]


def test_a_parameter_that_the_job_lacks_is_named(broker):
    with pytest.raises(paceq.InvalidInput, match="no argument for its parameter 'region'"):
        keys_of(lambda text, tenant, region: region, work, SPELLINGS)


def test_a_key_with_a_default_holds_its_limit(broker):
    gauge = Gauge()

    @paceq.job(limits=[paceq.Limit("tenant", concurrency=1, key=lambda tenant: tenant)])
    def hold(text, tenant="free"):
        gauge.hold(0.02)

    sent = [hold.send(text) for text in "abc"]
    batches = [
        hold.submit(list("def")),
        hold.submit(list("ghi"), params={"tenant": "free"}),
        hold.submit([{"text": text} for text in "jkl"], column="text"),
    ]
    with paceq.Worker():
        for message in sent:
            message.get_result(block=True, timeout=60_000)
        assert all(outcome.ok for batch in batches for outcome in batch.outcomes())
    assert gauge.peak == 1


def test_cost_and_unique_are_bound_as_a_key_is(broker):
    tokens = paceq.Limit("tokens", rate="100/s", cost=lambda tenant: len(tenant))
    job = paceq.job(work, limits=[tokens], unique=lambda tenant: tenant)
    assert len({job.send(*args, **kwargs).message_id for args, kwargs in [*SPELLINGS, (("b",), {})]}) == 1
    assert broker.policy_of(job.actor_name).weigh((("a",), {}))[1] == [4]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": {"c": 2, "d": 3}}, {"b": {"d": 3, "c": 2}, "a": 1}),
        (7, 7.0),
    ],
)
def test_equal_keys_have_one_budget(broker, one, other):
    limit = paceq.Limit("limit", concurrency=1, key=lambda key: key)
    with limit.acquire(key=one, timeout=30), pytest.raises(TimeoutError), limit.acquire(key=other, timeout=0.2):
        pass


def test_a_key_is_refused_by_a_limit_that_has_none(broker):
    with pytest.raises(paceq.InvalidInput, match="has no keys"):
        paceq.Limit("calls", concurrency=1).acquire(key="acme")


def test_a_key_cannot_be_paused_or_given_numbers_on_a_limit_that_has_none(broker):
    calls = paceq.Limit("calls", concurrency=1)
    for change in (calls.pause, functools.partial(calls.set, concurrency=2)):
        with pytest.raises(paceq.InvalidInput, match="has no keys"):
            change(key="acme")
    paceq.Limit("tenant").pause(key="acme")  # a bare name does not say how the code declares it
