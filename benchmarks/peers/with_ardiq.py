import asyncio

from ardiq import Ardiq
from trial import URL, chunks, run, work

app = Ardiq(redis_url=URL, queue_name="jobs", concurrency=100)


@app.task(name="echo")
async def echo(item):
    return work(item)


async def submit(items):
    return [sent for chunk in chunks(items) for sent in await app.enqueue_many(map(echo.prepare, chunk))]


async def result(sent):
    return (await sent.result(timeout=100)).value


if __name__ == "__main__":
    asyncio.run(run(["-m", "ardiq", "run", "--quiet", "with_ardiq:app"], echo.enqueue, result, submit))
