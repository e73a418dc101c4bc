"""Running one attempt at a job, from its claim to its ending. Start with `steps.py`.

steps         the steps of an attempt, in order
attempt       its state, who owns it, and its `Ending`
job_context   the attempt as the job sees it, from `paceq.current()`
message       the attempt as middleware sees it, and the outbox
plan, hooks   what is worked out once for all the jobs of an actor or a batch
endings       the step `classify`, which asks `meaning` what an error means
tracebacks    an exception as the `Error` that is stored
reports       the events for the lease's thread, and the reports that it makes of endings
runner        the threads and tasks, the latter on the loop of `event_loop`
watchdog      timeouts, and jobs that will not stop
resources     the option `setup`
variables     the context variables that an attempt starts with
offspring     what a job has started, and `programs` to end it
"""
