-- A bucket is the use of one limit under one key: the slots taken, the window log, and who waits.

-- luacheck: globals buckets timers
-- luacheck: read globals auto groups keys limits records rotation
-- luacheck: read globals NEVER call db each_call max milliseconds min now

-- How long a freed slot or a due permit is kept for the job that is next in field, whose worker may be gone.
buckets.GRACE = 0.1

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
  for i, spec in ipairs(db.groups:get(lane.gate).limits) do
    found[i] = buckets.get(spec.name, spec.keyed and lane.keys[i] or nil)
  end
  return found
end

-- Lanes of one group take turns by themselves. Between groups, which different workers may serve, the lane that
-- has waited longest keeps a reserved on the bucket, or a busy worker would reuse each slot and permit it frees.
function buckets.is_ahead(reserved, lane)
  if not reserved or reserved.gate == lane.gate or now > (reserved.expires or NEVER) then return false end
  local priority = db.groups:get(lane.gate).priority
  return reserved.priority < priority or (reserved.priority == priority and reserved.since <= lane.since)
end

-- `line` is 'next_slot' or 'next_permit'. Returns the reserved, unless another lane is ahead.
function buckets.reserve(bucket, field, lane)
  if buckets.is_ahead(bucket[field], lane) then return nil end
  bucket[field] = {gate = lane.gate, priority = db.groups:get(lane.gate).priority, since = lane.since}
  return bucket[field]
end

function buckets.drop_reservation(bucket, field, lane)
  if not buckets.is_ahead(bucket[field], lane) then bucket[field] = nil end
end

-- The lane's first job has gone without starting, and those who waited for its permit need not.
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

-- The slots open to this lane and, if one is being kept for another, until when.
function buckets.slots_for(bucket, lane)
  local free, reserved = buckets.free_slots(bucket), bucket.next_slot
  if free <= 0 or not buckets.is_ahead(reserved, lane) then return free end
  reserved.expires = reserved.expires or now + buckets.GRACE
  return free - 1, reserved.expires
end

function buckets.occupy(bucket, change)
  local limit = limits.get(bucket.limit)
  bucket.running, limit.running = bucket.running + change, limit.running + change
  if change < 0 then buckets.wake(bucket) end
end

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

-- Lets each waiting group look again. On a key, that is one lane a group: a group that no worker serves must not
-- use up the wake-up, and waking every lane would cost as much as there are lanes.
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
  -- The timers also list the keys that have parked lanes, for a change of limit to find.
  if bucket.waiters then timers.set('bucket', id, NEVER) end
end

-- Forgets the bucket's past. What still runs or waits on it stays.
function buckets.clear(bucket)
  local kept = {id = true, limit = true, key = true, running = true, waiters = true}
  for field in pairs(bucket) do
    if not kept[field] then bucket[field] = nil end
  end
end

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
