#!lua flags=allow-oom
-- Ends a lease whose process has stopped, giving back its jobs and slots.
--
-- Takes: lease, cause (see leases.release).

-- luacheck: read globals leases
-- luacheck: read globals args db

local lease = db.leases:get(args.lease)
if lease then leases.release(lease, args.cause) end
return {}
