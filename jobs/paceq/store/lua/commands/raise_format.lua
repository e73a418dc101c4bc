#!lua flags=allow-oom
-- Stamps the namespace with this release's format, unless a live process that holds a lease could not read that.
--
-- Takes:
--   stamp   Whether the format may be raised. Otherwise it is only read.
-- Gives the namespace's `format`.

-- luacheck: globals meta
-- luacheck: read globals keys outages
-- luacheck: read globals FORMAT LEASE_TERM args call db max now

local function has_earlier_worker()
  for _, id in ipairs(call('HKEYS', keys.workers)) do
    local renewed = db.leases:get(id).renewed
    -- An expired lease is ended only by another process's call, so the record of the last worker to die stays.
    local alive = now <= max(renewed + LEASE_TERM, outages.patient_until(renewed))
    if alive and (db.workers:get(id).format or 1) < FORMAT then return true end
  end
  return false
end

if args.stamp and meta.format < FORMAT then
  -- Workers that could not renew their leases during an outage are still alive.
  outages.notice_return()
  if not has_earlier_worker() then meta.format = FORMAT end
end
return {format = meta.format}
