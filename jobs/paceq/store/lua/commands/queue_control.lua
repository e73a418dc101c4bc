#!lua flags=allow-oom
-- Stops or restarts claims from a queue.
--
-- Takes: name, paused.

-- luacheck: globals meta
-- luacheck: read globals leases
-- luacheck: read globals args

local paused = meta.paused or {}
paused[args.name] = args.paused or nil
meta.paused = next(paused) and paused or nil
leases.wake_all()
return {}
