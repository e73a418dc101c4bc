#!lua flags=allow-oom
-- A supervisor vouches for its processes, which cannot speak for themselves while a job holds the GIL.
--
-- Takes: leases.

-- luacheck: read globals leases outages
-- luacheck: read globals args db

outages.notice_return()
for _, id in ipairs(args.leases) do
  local lease = db.leases:get(id)
  if lease then leases.renew(lease) end
end
return {}
