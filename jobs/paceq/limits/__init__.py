"""Limits as users hold them: changing one, settling a cost, and spending it from code that is not a job.

What a limit declares is in `options/declared_limit.py`. The rules that enforce it are Lua, in `store/lua/lib/limits/`.
"""
