-- Keeps blocked groups out of the rotation, so that they cost a claim nothing until they may be able to run.
--
-- A group rests on a bucket, and keeps its turn. It is roused when the bucket wakes its waiters, when its timer is due,
-- or by any other hint.
--
-- Thousands of batches may share a limit, and rousing them all for each free slot would cost as much as not resting. So
-- the groups of one queue and actor that share the same limits form a line, in the order of the rotation. Only the
-- first waits for the bucket, and when it leaves the line it rouses the next. The same workers serve all of a line, so
-- a group that nobody serves holds up no other. A line belongs to all the limits that its groups share, or else they
-- would all move from one line to another whenever a different limit was the one that blocked them.
--
-- Processes of an earlier release know nothing of lines, and rouse no group when they change a limit or resume a queue.
-- So every rest ends after LONGEST seconds, and a line may hold members that are out of date.

-- luacheck: globals claim groups resting
-- luacheck: read globals buckets keys learning limits ready timers
-- luacheck: read globals NEVER call db each_call min now short_hash

local LONGEST = 30

-- For each bucket, the set of the actors of the groups that this call has found it to block.
local blocked_actors
each_call(function() blocked_actors = {} end)

-- Returns the bucket on which the groups of paused queues rest. No real limit has an empty name.
function resting.paused_queues()
  return buckets.get('')
end

-- Returns the id of the line for a group that this bucket blocks, or nil if no other group can wait for the bucket.
local function line_for(group, bucket)
  local shared, is_among = {}, false
  for _, spec in ipairs(group.limits) do
    if not limits.is_private(spec.name) then
      if not spec.keyed then
        shared[#shared + 1], is_among = {spec.name, spec.slotless or false}, is_among or spec.name == bucket.id
      end
    elseif spec.name == bucket.id then
      return nil
    end
  end
  return short_hash(group.queue, group.actor, is_among and shared or bucket.id)
end

-- Returns the first group of the line, after dropping any members in front of it that are out of date.
local function first_in(line)
  while true do
    local member = call('ZRANGE', keys.line(line), 0, 0)[1]
    if not member then return nil end
    local group = db.groups:get(ready.id_of(member))
    if group and group.line == line and group.turn and ready.member(group) == member then return group end
    call('ZREM', keys.line(line), member)
  end
end

-- Takes the group out of its line, if it is in one, and rouses the group that is then first.
function resting.leave_line(group)
  local line = group.line
  if not line then return end
  local first = first_in(line)
  group.line = nil
  if group.turn then call('ZREM', keys.line(line), ready.member(group)) end
  local successor = first == group and first_in(line)
  if successor then groups.hint(successor.id) end
end

local function has_reservation(group, bucket)
  return (bucket.next_slot or {}).gate == group.id or (bucket.next_permit or {}).gate == group.id
end

-- Whether a rest would cost more than it saves. A busy limit that several actors share would at once rouse a group of
-- each, so one of each may as well stay in the rotation.
local function is_futile(group, bucket)
  local actors = blocked_actors[bucket] or {}
  local is_another_actor = next(actors) and not actors[group.actor]
  blocked_actors[bucket], actors[group.actor] = actors, true
  return is_another_actor and not group.line and learning.is_busy(bucket)
end

-- Takes the group out of the rotation until the bucket may have room, unless that is futile. `time` is when to look
-- again, or NEVER.
function resting.begin(group, bucket, time)
  if is_futile(group, bucket) then
    buckets.add_waiter(bucket, group.id)
    claim.look_again = min(claim.look_again, time)
    return
  end
  local line = line_for(group, bucket)
  if line ~= group.line then resting.leave_line(group) end
  if line then
    call('ZADD', keys.line(line), group.priority, ready.member(group))
    call('EXPIRE', keys.line(line), 4 * LONGEST)
  end
  group.resting, group.line = true, line
  ready.remove(group)

  -- A group with a reservation is woken wherever it stands in line, since the others would wait for it.
  if not line or first_in(line) == group or has_reservation(group, bucket) then
    buckets.add_waiter(bucket, group.id)
    buckets.remember(bucket, now + LONGEST)
  else
    time = NEVER
  end
  timers.set('gate', group.id, min(time, now + LONGEST))
end

-- Puts the group back in the rotation, if it rests. It stays in its line until a claim has examined it.
function resting.rouse(group)
  if group and group.resting then
    group.resting, groups.blocked[group.id] = nil, nil
    timers.clear('gate', group.id)
    ready.add(group)
    ready.read_again(group)
  end
end
