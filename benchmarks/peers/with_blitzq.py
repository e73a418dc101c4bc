import asyncio

from blitzq import Queue
from trial import URL, chunks, run, work

queue = Queue(name="default", redis_url=URL)


@queue.task(name="echo")
async def echo(item):
    return work(item)


async def submit(items):
    return [sent for chunk in chunks(items) for sent in await echo.enqueue_many([(item,) for item in chunk])]


if __name__ == "__main__":
    worker = ["-m", "blitzq", "worker", "with_blitzq:queue"]
    asyncio.run(run(worker, echo.enqueue, lambda sent: sent.result(), submit))
