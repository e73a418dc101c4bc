"""Workers. Each line imports only those below it.

supervisor/   the parent that keeps worker processes running, and its children
inline/       `paceq.testing.inline()`
runs/         `paceq.run` and `paceq run`: a batch with its own workers and a journal
worker        `paceq.Worker`, which puts slots in place of Dramatiq's threads
targets       finding the jobs that a command line names
slots         turning claims into attempts, and their endings into reports
services/     metrics, schedules, database connections and finding deadlocks
execution/    one attempt at one job
calls/        what a job's HTTP errors say about the service behind them
"""
