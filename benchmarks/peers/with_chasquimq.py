import asyncio
import sys

from chasquimq import Queue, Worker
from trial import URL, chunks, run, work


async def handle(job):
    return work(job.data)


async def serve():
    await Worker("jobs", handle, redis_url=URL, store_results=True, events_enabled=False).run()


async def main():
    queue = Queue("jobs", redis_url=URL)

    async def send(item):
        return await queue.add("echo", item)

    async def submit(items):
        jobs = [[{"name": "echo", "data": item} for item in chunk] for chunk in chunks(items)]
        return [await queue.add_bulk(chunk) for chunk in jobs]

    async def collect(submitted):
        values = []
        for jobs in submitted:
            found = {}
            while missing := [job.id for job in jobs if found.get(job.id) is None]:
                await asyncio.sleep(0.005 if found else 0)
                found |= zip(missing, await queue.get_job_result_bulk(missing), strict=True)
            values += [found[job.id] for job in jobs]
        return values

    await run([__file__, "worker"], send, lambda job: job.wait_for_result(poll_interval=0.001), submit, collect)


asyncio.run(serve() if sys.argv[1] == "worker" else main())
