-- How long to wait for a silent process when Redis may have been away.

-- luacheck: globals meta outages
-- luacheck: read globals LEASE_TERM now

local RETURNS = 4 -- Together they span more than the longest term.

function outages.notice_return()
  if now - meta.seen > LEASE_TERM / 2 then
    meta.returns = meta.returns or {}
    table.insert(meta.returns, meta.back)
    if #meta.returns > RETURNS then table.remove(meta.returns, 1) end
    meta.back = now
  end
  if now - meta.seen > 0.5 then meta.seen = now end
end

-- A process last heard at `heard` is not given up for dead before this time, as it may not have been able to call.
-- It gets one term from the first return that followed. Later returns give it no more: a series of short-lived
-- processes looks like a series of outages, and would keep a dead one's slots taken for ever.
function outages.patient_until(heard, term)
  for _, back in ipairs(meta.returns or {}) do
    if back > heard then return back + (term or LEASE_TERM) end
  end
  return meta.back + (term or LEASE_TERM)
end
