import json
import time

import django
import dramatiq
from asgiref.sync import sync_to_async
from django.db import connection

import paceq.django

if django.VERSION >= (6,):
    from django.tasks import task
else:
    from django_tasks import task


@task
@paceq.django.options(rate="5/s")
def clock(label: str):
    return time.time()


@task(takes_context=True)
@paceq.django.options(max_retries=1, min_backoff=1)
def flaky(context):
    assert context.attempt == 2
    return context.task_result.id


@task
def parse(text):
    return json.loads(text)


@task
def query():
    """Says whether an earlier job's connection was still open."""
    stale = connection.connection is not None
    connection.ensure_connection()
    return stale


@task
async def query_async():
    return await sync_to_async(query.func)()


@dramatiq.actor(rate="100/s", store_results=True)
def plain(number):
    return number + 1
