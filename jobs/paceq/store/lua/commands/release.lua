#!lua flags=allow-oom
-- Ends a lease whose process has stopped, and gives back its jobs and slots.
--
-- Takes:
--   lease   The lease's id. A lease that has ended already is ignored.
--   cause   'stopped', 'died' or 'overdue', as `leases.release` explains.
-- Gives nothing.

-- luacheck: read globals leases
-- luacheck: read globals args db

local lease = db.leases:get(args.lease)
if lease then leases.release(lease, args.cause) end
return {}
