#!lua flags=allow-oom
-- Stops or restarts claims from a queue.
--
-- Takes:
--   name     The queue's name.
--   paused   True to stop claims, and false to restart them.
-- Gives nothing.

-- luacheck: globals meta
-- luacheck: read globals leases
-- luacheck: read globals args

local paused = meta.paused or {}
paused[args.name] = args.paused or nil
meta.paused = next(paused) and paused or nil
leases.wake_all()
return {}
