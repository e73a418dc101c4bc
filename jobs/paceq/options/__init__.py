"""The options of a job and of one call: checking them, and what they make of each call. Nothing here reaches a server.

`policy.py` checks a job's options when it is declared, with `declared_limit.py` for its limits and `cron.py` for its
schedule. `call.py` checks the options of one call. `routing.py` applies both to a message that is being sent.
"""
