#!lua flags=allow-oom
-- Stores which of a worker's jobs wait for other jobs, and gives the same for every worker, so that deadlocks can be
-- found.
--
-- Takes:
--   lease   The worker's lease.
--   blobs   Its `Waiting`, or nothing if none of its jobs waits any more.
-- Gives `now`. If there was a blob, each live worker's `Waiting` is attached.

-- luacheck: read globals keys
-- luacheck: read globals LEASE_TERM args attach call milliseconds next_blob now

local own = next_blob()
if not own then
  call('HDEL', keys.waits, args.lease)
  return {now = now}
end
call('HSET', keys.waits, args.lease, own)
call('PEXPIRE', keys.waits, milliseconds(LEASE_TERM))

local all = call('HGETALL', keys.waits)
for i = 1, #all, 2 do
  if call('HEXISTS', keys.leases, all[i]) == 1 then attach(all[i + 1]) else call('HDEL', keys.waits, all[i]) end
end
return {now = now}
