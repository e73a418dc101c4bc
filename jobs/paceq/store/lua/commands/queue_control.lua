#!lua flags=allow-oom
-- Stops or restarts claims from a queue.
--
-- Takes:
--   name     The queue's name.
--   paused   True to stop claims, and false to restart them.
-- Gives nothing.

-- luacheck: globals meta
-- luacheck: read globals buckets leases resting
-- luacheck: read globals args

local paused = meta.paused or {}
paused[args.name] = args.paused or nil
meta.paused = next(paused) and paused or nil
if not args.paused then buckets.wake(resting.paused_queues()) end
leases.wake_all()
return {}
