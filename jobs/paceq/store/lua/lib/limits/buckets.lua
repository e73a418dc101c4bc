-- A bucket is the use of one limit under one key: the slots that are taken, the recent starts, and who is waiting. A
-- limit with no key has one bucket, which is called shared.
--
-- This module loads and saves buckets, counts their slots and wakes their waiters. rate.lua, window.lua, learning.lua,
-- throttle.lua and auto.lua keep their own fields on the same record. Each bucket has a Redis key of its own, so that
-- an idle one can expire. That lets a limit have any number of keys.
--
-- Lanes of one group take turns by themselves. Different groups may be served by different workers, though, and a busy
-- worker would reuse each slot or permit that it frees. So the most urgent lane that has waited longest gets a
-- reservation on the bucket, in its field `next_slot` or `next_permit`.

-- luacheck: globals buckets timers
-- luacheck: read globals auto groups keys limits records rotation
-- luacheck: read globals NEVER call each_call max milliseconds min now

-- The seconds for which a free slot or a due permit stays reserved. It is short, since the lane's worker may be gone.
buckets.GRACE = 0.1

-- This call's buckets and their packed forms by id, the numbers by bucket, and the list of buckets by lane.
local loaded, stored, numbers, drawn_by
each_call(function() loaded, stored, numbers, drawn_by = {}, {}, {}, {} end)

function buckets.id(name, key)
  return key and name .. '|' .. key or name
end

function buckets.get(name, key)
  local id = buckets.id(name, key)
  if not loaded[id] then
    stored[id] = call('GET', keys.bucket(id))
    loaded[id] = stored[id] and records.decode(stored[id]) or {id = id, limit = name, key = key, running = 0}
  end
  return loaded[id]
end

function buckets.by_id(id)
  local name, key = id:match('^([^|]*)|(.*)$')
  return buckets.get(name or id, key)
end

-- Returns the numbers in force for the bucket, as `limits.numbers` does.
function buckets.numbers(bucket)
  numbers[bucket] = numbers[bucket] or limits.numbers(bucket.limit, bucket.key)
  return numbers[bucket]
end

function buckets.forget_numbers()
  numbers = {}
end

-- The buckets that a lane's jobs draw on, in the order of its group's limits and of its entries' costs.
function buckets.of(lane)
  if drawn_by[lane] then return drawn_by[lane] end
  local found = {}
  drawn_by[lane] = found
  for i, spec in ipairs(groups.of(lane).limits) do
    found[i] = buckets.get(spec.name, spec.keyed and lane.keys[i] or nil)
  end
  return found
end

-- Whether `reserved` is a live reservation of another group that comes before this lane.
function buckets.is_ahead(reserved, lane)
  if not reserved or reserved.gate == lane.gate or now > (reserved.expires or NEVER) then return false end
  local priority = groups.of(lane).priority
  return reserved.priority < priority or (reserved.priority == priority and reserved.since <= lane.since)
end

-- Makes a reservation for the lane and returns it, unless another is ahead. `field` is 'next_slot' or 'next_permit'.
function buckets.reserve(bucket, field, lane)
  if buckets.is_ahead(bucket[field], lane) then return nil end
  bucket[field] = {gate = lane.gate, priority = groups.of(lane).priority, since = lane.since}
  return bucket[field]
end

-- Clears the reservation, unless it is ahead of this lane.
function buckets.drop_reservation(bucket, field, lane)
  if not buckets.is_ahead(bucket[field], lane) then bucket[field] = nil end
end

-- Called when the lane's first job has left without starting. Frees the permits that were reserved for it, and wakes
-- the groups that waited behind them.
function buckets.give_up_permits(lane)
  for _, bucket in ipairs(buckets.of(lane)) do
    if bucket.next_permit and bucket.next_permit.gate == lane.gate then bucket.next_permit = nil end
    buckets.wake(bucket)
  end
end

function buckets.free_slots(bucket)
  local limit = buckets.numbers(bucket)
  if limit.paused then return 0 end
  return min(limit.concurrency or NEVER, limit.auto and auto.bound(bucket) or NEVER) - bucket.running
end

-- Returns how many slots are open to this lane and, if one is reserved for another group, until when.
function buckets.slots_for(bucket, lane)
  local free, reserved = buckets.free_slots(bucket), bucket.next_slot
  if free <= 0 or not buckets.is_ahead(reserved, lane) then return free end
  reserved.expires = reserved.expires or now + buckets.GRACE
  return free - 1, reserved.expires
end

-- Takes `change` slots, or frees them if it is negative.
function buckets.occupy(bucket, change)
  local limit = limits.get(bucket.limit)
  bucket.running, limit.running = bucket.running + change, limit.running + change
  if change < 0 then buckets.wake(bucket) end
end

-- Notes that the group is to be woken when the bucket may have room.
function buckets.add_waiter(bucket, group_id)
  bucket.waiters = bucket.waiters or {}
  bucket.waiters[group_id] = true
end

function buckets.drop_waiter(bucket, group_id)
  if bucket.waiters then
    bucket.waiters[group_id] = nil
    if not next(bucket.waiters) then
      bucket.waiters = nil
      if bucket.key then timers.clear('bucket', bucket.id) end
    end
  end
end

-- Lets each waiting group look again. For a key, that wakes one lane in each group. Waking only one lane in all would
-- stall if no worker served its group, and waking every lane would cost as much as there are lanes.
function buckets.wake(bucket)
  if not bucket.waiters then return end
  for group_id in pairs(bucket.waiters) do
    if bucket.key then
      rotation.unpark_one(bucket, group_id)
    else
      groups.hint(group_id)
      buckets.drop_waiter(bucket, group_id)
    end
  end
end

function timers.handlers.bucket(id)
  local bucket = buckets.by_id(id)
  buckets.wake(bucket)
  -- A timer that is never due marks the key as having parked lanes, so that a change of the limit can find it.
  if bucket.waiters then timers.set('bucket', id, NEVER) end
end

-- Forgets the bucket's history, but not the jobs that still run or wait on it.
function buckets.clear(bucket)
  local kept = {id = true, limit = true, key = true, running = true, waiters = true}
  for field in pairs(bucket) do
    if not kept[field] then bucket[field] = nil end
  end
end

-- Writes back the buckets that have changed. An idle one gets a TTL, or is deleted if nothing in it matters any more.
function buckets.save()
  for id, bucket in pairs(loaded) do
    local in_use = bucket.running > 0 or (bucket.key and bucket.waiters)
    local matters_until = max(bucket.remember or 0, bucket.paused_until or 0)
    local packed = records.encode(bucket)
    if not in_use and matters_until <= now then
      if stored[id] then call('DEL', keys.bucket(id)) end
    elseif packed ~= stored[id] then
      if in_use then
        call('SET', keys.bucket(id), packed)
      else
        call('SET', keys.bucket(id), packed, 'PX', milliseconds(matters_until - now + 1))
      end
    end
  end
end

-- Keeps an idle bucket until `time`, because something in it matters until then.
function buckets.remember(bucket, time)
  bucket.remember = max(bucket.remember or 0, time)
end
