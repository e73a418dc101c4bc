#!lua flags=allow-oom
-- Renews leases without an exchange. A supervisor does this for its processes, which cannot call while a job holds the
-- GIL.
--
-- Takes:
--   leases   The leases' ids. Those that have ended are ignored.
-- Gives nothing.

-- luacheck: read globals leases outages
-- luacheck: read globals args db

outages.notice_return()
for _, id in ipairs(args.leases) do
  local lease = db.leases:get(id)
  if lease then leases.renew(lease) end
end
return {}
