-- A lease is a process's right to the jobs and slots that it holds. Whatever ends a lease gives them all back.

-- luacheck: globals leases timers
-- luacheck: read globals buckets entries groups holders inbox jobs keys lanes limits outages
-- luacheck: read globals LEASE_TERM args call db max now

local RENEW_EVERY = 0.25
local SUSPECT = 2 -- losses after which a job runs alone, so that the next one is surely its own doing

function leases.renew(lease)
  -- Busy workers call thousands of times a second.
  if now - lease.renewed > RENEW_EVERY then
    lease.renewed = now
    timers.set('lease', lease.id, now + LEASE_TERM + RENEW_EVERY)
    holders.watch()
  end
end

-- `worker` is a `WorkerInfo` of records.py.
function leases.describe(id, worker)
  local before = db.workers:get(id)
  worker.id, worker.since = id, before and before.since or now
  db.workers:put(worker)
  limits.declare(worker.limits, 1)
  if before then limits.declare(before.limits, -1) end
  holders.reconsider()
  for _, queue in ipairs(worker.queues) do call('SADD', keys.serves(id), 'queue:' .. queue) end
  for _, actor in ipairs(worker.actors) do call('SADD', keys.serves(id), 'actor:' .. actor) end
end

function leases.open(id, worker)
  leases.describe(id, worker)
  return db.leases:put({id = id, address = args.address, running = 0, renewed = 0})
end

function leases.serves(id, group)
  local found = call('SMISMEMBER', keys.serves(id), 'queue:' .. group.queue, 'actor:' .. group.actor)
  return found[1] + found[2] == 2
end

function leases.wake(id)
  call('ZREM', keys.idle, id)
  inbox.send(db.leases:get(id).address)
end

function leases.wake_all()
  for _, id in ipairs(call('ZRANGE', keys.idle, 0, -1)) do leases.wake(id) end
end

-- Wakes the least busy worker of each hinted group. It wakes the next if it leaves work behind.
function leases.wake_for_hints()
  local idle = next(groups.hinted) and call('ZRANGE', keys.idle, 0, -1) or {}
  for group_id in pairs(#idle > 0 and groups.hinted or {}) do
    local group = not groups.blocked[group_id] and db.groups:get(group_id)
    for i, id in ipairs(group and group.turns + group.delayed > 0 and idle or {}) do
      if id ~= args.lease and leases.serves(id, group) then
        leases.wake(table.remove(idle, i))
        break
      end
    end
  end
end

-- Tells every worker to stop the job with this id, or the jobs of this batch.
function leases.signal_cancel(id)
  for _, lease_id in ipairs(call('HKEYS', keys.leases)) do
    local lease = db.leases:get(lease_id)
    if lease and lease.running > 0 then
      lease.cancels = lease.cancels or {}
      table.insert(lease.cancels, id)
      leases.wake(lease_id)
    end
  end
end

-- Counts `change` more jobs of the lane as running under the lease, with a slot each in its limits.
function leases.hold(lease, lane, change)
  local specs = db.groups:get(lane.gate).limits
  lease.running = lease.running + change
  lanes.count(lane, 'running', change)
  for i, bucket in ipairs(buckets.of(lane)) do
    if not specs[i].slotless then buckets.occupy(bucket, change) end
  end
end

local function give_back(lane, entry, cause)
  local group = db.groups:get(lane.gate)
  if cause ~= 'stopped' and group.alone then
    local overdue = cause == 'overdue'
    return jobs.fail_attempt(lane, entry, overdue and 'TimeLimitExceeded' or 'WorkerLost',
      overdue and 'it ran past its timeout without letting any other thread run'
        or 'its process died again and again, the last time while running nothing else')
  end
  entry.losses = entry.losses + ({stopped = 0, died = 1, overdue = SUSPECT})[cause]
  if entry.losses >= SUSPECT then
    lane = lanes.open(groups.open(group, true), lane.batch, lane.keys)
  end
  jobs.queue(lane, {entries.write(entry)}, true)
end

-- `cause` is 'stopped' (in good order), 'died', or 'overdue' (killed, as it had frozen with every job overdue).
function leases.release(lease, cause)
  local held, lost = call('HGETALL', keys.held(lease.id)), {}
  for i = 1, #held, 2 do
    local lane = db.lanes:get(held[i]:sub(1, 16))
    leases.hold(lease, lane, -1)
    -- An empty entry is only a slot: its job has an outcome already.
    if held[i + 1] ~= '' then lost[#lost + 1] = {lane = lane, entry = entries.read(held[i + 1])} end
  end
  -- Each goes to the front of its lane, so the last goes first.
  table.sort(lost, function(a, b) return (tonumber(a.entry.id) or 0) > (tonumber(b.entry.id) or 0) end)
  for _, job in ipairs(lost) do give_back(job.lane, job.entry, cause) end

  local worker = db.workers:get(lease.id)
  limits.declare(worker.limits, -1)
  if worker.private then timers.set('flush', worker.queues[1], now) end
  call('DEL', keys.held(lease.id), keys.serves(lease.id), keys.reply(lease.id))
  call('ZREM', keys.idle, lease.id)
  timers.clear('lease', lease.id)
  db.leases:drop(lease.id)
  db.workers:drop(lease.id)
  holders.reconsider()
  -- It may have been the one that was woken for a group, or that knew when to look again.
  leases.wake_all()
end

function timers.handlers.lease(id)
  local lease = db.leases:get(id)
  local due = max(lease.renewed + LEASE_TERM + RENEW_EVERY, outages.patient_until(lease.renewed))
  if due > now then timers.set('lease', id, due) else leases.release(lease, 'died') end
end
