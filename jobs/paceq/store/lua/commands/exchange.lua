#!lua
-- A worker's one call: renew its lease, commit what it finished, and claim jobs for its free slots.
--
-- Takes: lease, number (of this exchange), address, worker (to open the lease), update (a new `worker`),
--        reports and then requests, with their blobs; progress, free, allowance, known_batches; full (see memory.lua).
-- Gives: an `Exchanged` of records.py, with the claimed entries and then the batch headers attached.

-- luacheck: globals meta
-- luacheck: read globals claim finish keys leases lifecycle memory outages requests singles timers
-- luacheck: read globals LEASE_TERM args attach call db min now

outages.notice_return()
local lease = db.leases:get(args.lease)
if lease and args.number <= lease.number then
  -- The reply was lost. An older number is a stray copy that nobody waits for.
  local reply, fields, headers = cmsgpack.unpack(call('GET', keys.reply(lease.id)))
  local held = #fields > 0 and call('HMGET', keys.held(lease.id), unpack(fields)) or {}
  for _, packed in ipairs(held) do attach(packed) end
  for _, header in ipairs(headers) do attach(header) end
  return reply
end
if lease and args.number > lease.number + 1 then
  -- A restart or failover dropped exchanges, so what it holds here is not what it runs.
  leases.release(lease, 'stopped')
  lease = nil
end
if not lease and not args.worker then return {lost = true} end
lease = lease or leases.open(args.lease, args.worker)
if args.update then leases.describe(lease.id, args.update) end
lease.number = args.number
leases.renew(lease)
if not args.full then meta.added = nil end

for id, progress in pairs(args.progress or {}) do
  if call('HEXISTS', keys.jobs, id) == 1 then singles.note(id).progress = progress end
end
for _, report in ipairs(args.reports) do finish.apply(lease, report) end
if args.requests then requests.apply(args.requests) end
timers.fire()
lifecycle.tidy() -- before the claim, which can then take a callback that this queues
claim.fill(lease, args.free)
local held_back = args.full and memory.review_claim() or nil
lifecycle.tidy() -- before the reply, which must count the timers that this sets

local granted, headers = {}, {}
for _, grant in ipairs(claim.grants) do granted[grant.group] = db.groups:get(grant.group) end
for i, id in ipairs(claim.headers) do
  headers[i] = call('HGET', keys.headers, id)
  attach(headers[i])
end

local watched = args.requests and args.requests.watched
local reply = cmsgpack.pack({
  time = now,
  grants = claim.grants,
  groups = next(granted) and granted,
  headers = claim.headers,
  cancels = lease.cancels,
  held_back = held_back,
  ended = watched and requests.ended(watched),
  look_again = min(claim.look_again, timers.next(), now + LEASE_TERM) - now,
})
lease.cancels = nil
call('SET', keys.reply(lease.id), cmsgpack.pack(reply, claim.fields, headers))
return reply
