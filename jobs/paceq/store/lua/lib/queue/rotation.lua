-- Decides which of a group's lanes is served next.
--
-- A lane in which jobs wait is either in its group's rotation (`in_turn`) or `parked` on a key that has no room. Lanes
-- in the rotation take turns, which is what makes batches and tenants fair. Parked lanes cost a claim nothing, however
-- many there are.
--
-- Lanes park only on keyed limits, since a shared limit blocks the whole group anyway. In simulation, parking on any
-- limit cost thousands of operations per job, as lanes bounced between a rate and a concurrency. This design cost 3 to
-- 5, with up to 100,000 keys.
--
-- When a key has room, one lane is woken in each group that waits for it. After that lane has been examined, it must
-- pass the wake-up on to the next, or the rest would stay parked.

-- luacheck: globals rotation
-- luacheck: read globals buckets groups keys lanes timers
-- luacheck: read globals call db

-- Puts the lane at the back of its group's rotation.
function rotation.take_turn(lane)
  local group = groups.of(lane)
  call('ZADD', keys.turns(group.id), lanes.next_score(), lane.id)
  if not lane.in_turn then
    lane.in_turn, group.turns = true, group.turns + 1
    if not group.turn then groups.rotate(group) end
    groups.hint(group.id)
  end
end

-- Returns the key of the sorted set of the group's lanes that are parked on this bucket.
local function parking(bucket_id, group_id)
  return keys.parked(group_id .. ':' .. bucket_id)
end

-- If the lane was woken by a key that still has room, wakes the group's next lane on that key. Call it whatever has
-- become of a woken lane.
function rotation.pass_wake_up(lane)
  local bucket = lane.woken_by and buckets.by_id(lane.woken_by)
  lane.woken_by = nil
  if bucket and bucket.id ~= lane.parked and buckets.free_slots(bucket) > 0 then
    rotation.unpark_one(bucket, lane.gate)
  end
end

-- Takes the lane out of the rotation, or off its key.
function rotation.withdraw(lane)
  local group = groups.of(lane)
  if lane.in_turn then
    call('ZREM', keys.turns(group.id), lane.id)
    lane.in_turn, group.turns = nil, group.turns - 1
    if group.turns == 0 then groups.rotate(group) end
  elseif lane.parked then
    local key = parking(lane.parked, group.id)
    call('ZREM', key, lane.id)
    if call('EXISTS', key) == 0 then buckets.drop_waiter(buckets.by_id(lane.parked), group.id) end
    lane.parked = nil
  end
end

-- Sets the lane aside until the bucket wakes it. `time` is when to look again, or NEVER to wait for a free slot.
function rotation.park(lane, bucket, time)
  rotation.withdraw(lane)
  lane.parked = bucket.id
  call('ZADD', parking(bucket.id, lane.gate), lane.since, lane.id)
  buckets.add_waiter(bucket, lane.gate)
  timers.set_sooner('bucket', bucket.id, time)
end

-- Returns the id of the group's lane that has waited longest for this bucket.
function rotation.first_parked(bucket_id, group_id)
  return call('ZRANGE', parking(bucket_id, group_id), 0, 0)[1]
end

-- Moves that lane back into the rotation.
function rotation.unpark_one(bucket, group_id)
  local id = bucket.waiters and bucket.waiters[group_id] and rotation.first_parked(bucket.id, group_id)
  if id then
    local lane = db.lanes:get(id)
    rotation.withdraw(lane)
    lane.woken_by = bucket.id
    rotation.take_turn(lane)
  end
end
