"""The limit for documents: one process moves the same JSON with MSET and MGET, with no queue and no guarantees."""

import json
import time

import msgspec
import redis
from trial import DOCUMENTS, URL, chunks, documents, work

client = redis.Redis.from_url(URL)


def through_redis(values):
    keys = [f"bare:{number}" for number in range(len(values))]
    client.mset(dict(zip(keys, map(msgspec.json.encode, values), strict=True)))
    return [*map(msgspec.json.decode, client.mget(keys))]


figures = {}
for column in DOCUMENTS:
    items = documents(column)
    began = time.perf_counter()
    values = [value for chunk in chunks(items) for value in through_redis([*map(work, through_redis(chunk))])]
    figures[column] = len(items) / (time.perf_counter() - began)
    assert values == [*map(work, items)]
print(json.dumps(figures))
