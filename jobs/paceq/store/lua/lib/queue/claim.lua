-- Fills a worker's free slots with jobs.
--
-- Priority is strict. Within one priority the free slots are divided among the groups that the worker serves, and
-- within a group among its lanes. The functions nest in the same way: `fill`, `serve_level`, `serve_group`,
-- `serve_lane`. For each lane, admit.lua says how many jobs may start, and `hand_over` moves them to the worker's
-- lease.
--
-- A lane that a key blocks is parked, and the claim goes on to the next. A shared limit blocks the whole group, which
-- stays first in line so that it is served as soon as the limit has room.

-- luacheck: globals claim groups
-- luacheck: read globals admit batches buckets entries jobs keys lanes leases limits memory rotation throttle trials
-- luacheck: read globals NEVER STEP STEP_BYTES args attach call ceil db max meta min now set_fields

-- A claim looks at this many blocked groups each time. Further ones rest, if no other group shares their limit.
local CROWD = 16

-- A worker that finishes a full claim within this many seconds is running very short jobs.
local QUICK = 0.01

-- The state of the current claim:
--   lanes_left       How many more lanes it may examine, so that it does not hold Redis for long.
--   bytes_left       How many more bytes of entries it may hand over.
--   known_batches    The set of the batches whose headers the worker has.
--   blocked_groups   How many groups it has found blocked.
--   whole_turns      Whether one lane may fill all the slots.
local lanes_left, bytes_left, known_batches, blocked_groups, whole_turns

-- Moves the admitted jobs from the lane to the lease, and adds them to the reply.
local function hand_over(lease, lane, group, grant)
  local fields, claimed = {}, #claim.fields
  for i, packed in ipairs(lanes.pop(lane, grant.count)) do
    local field = lane.id .. entries.id(packed)
    fields[2 * i - 1], fields[2 * i], claim.fields[claimed + i] = field, packed, field
    attach(packed)
    bytes_left = bytes_left - #packed
  end
  if bytes_left <= 0 then lanes_left = 0 end
  set_fields(keys.held(lease.id), fields)
  leases.hold(lease, lane, grant.count)
  lane.since = now
  if lane.batch and not known_batches[lane.batch] then
    known_batches[lane.batch] = true
    table.insert(claim.headers, lane.batch)
  end
  table.insert(claim.grants, {
    lane = lane.id, group = group.id, batch = lane.batch, keys = lane.keys, count = grant.count,
    starts = grant.starts, allowance = grant.allowance,
  })
end

-- Claims up to `wanted` jobs of the lane. Returns how many it took, and whether the whole group is blocked.
local function serve_lane(lease, lane, group, wanted)
  if lane.batch and not batches.is_running(lane.batch) then
    -- The batch has been stopped, and its sweep will empty the lane.
    rotation.withdraw(lane)
    wanted = 0
  elseif lane.batch then
    wanted = min(wanted, trials.admit(db.batches:get(lane.batch), lane))
  end
  if wanted <= 0 then
    rotation.pass_wake_up(lane)
    return 0
  end
  if args.full and memory.holds_back(lane) then
    -- Lanes that wait for memory may use only half of the call, since the groups behind them may be what frees some.
    return 0, memory.pass_over(lane) or lanes_left <= 2 * STEP
  end
  local grant = admit.lane(lane, group, lanes.fitting(lane, wanted, bytes_left))
  if grant.count > 0 then hand_over(lease, lane, group, grant) end
  if grant.spent then lanes_left = lanes_left - throttle.give_up(lane, grant.spent) end
  if grant.too_costly then jobs.fail_if_too_costly(lane, lanes.pop(lane, 1)[1]) end

  local blocker = grant.blocker
  if blocker and blocker.key then
    rotation.park(lane, blocker, grant.look_again)
  elseif grant.count > 0 and lane.waiting > 0 then
    rotation.take_turn(lane)
  end
  if blocker and not blocker.key then
    buckets.add_waiter(blocker, group.id)
    claim.look_again = min(claim.look_again, grant.look_again)
    groups.blocked[group.id] = grant.look_again
    if grant.count == 0 then
      blocked_groups = blocked_groups + 1
      if blocked_groups > CROWD and limits.is_private(blocker.limit) then groups.rest(group, grant.look_again) end
      -- The lane stays first in line and keeps any wake-up, so it is served as soon as the limit has room.
      return 0, true
    end
  end
  rotation.pass_wake_up(lane)
  return grant.count, blocker and not blocker.key
end

-- Returns how many of the group's waiting jobs its shared limits have slots for.
local function shared_slots(group)
  local free = group.waiting
  for _, spec in ipairs(group.limits) do
    if not (spec.keyed or spec.slotless) then free = min(free, buckets.free_slots(buckets.get(spec.name))) end
  end
  return free
end

-- Returns a guide for dividing the group among lanes and workers. It is at least 1, so that a blocked lane is still
-- examined and can make its reservation.
local function room(group)
  return max(1, shared_slots(group))
end

-- Returns the most jobs of the group that this worker may take. It leaves a share for each worker that runs nothing, or
-- CPU-bound jobs would all land in one process.
local function fair_share(lease, group)
  local available, workers = room(group), 1
  for _, id in ipairs(available > 1 and call('ZRANGE', keys.idle, 0, 0, 'BYSCORE') or {}) do
    if id ~= lease.id and leases.serves(id, group) then workers = workers + 1 end
  end
  return workers > 1 and ceil(available / workers) or NEVER
end

-- Claims up to `wanted` jobs from the group's lanes in turn. Returns how many it took.
local function serve_group(lease, group, wanted)
  local taken, blocked = 0, false
  while taken < wanted and group.turns > 0 and not blocked and lanes_left > 0 do
    local open = min(wanted - taken, room(group))
    local turns = call('ZRANGE', keys.turns(group.id), 0, open - 1)
    local each = whole_turns and open or ceil(open / #turns)
    for _, id in ipairs(turns) do
      local count
      count, blocked = serve_lane(lease, db.lanes:get(id), group, min(each, wanted - taken))
      -- A blocked group is not counted. It stays first in line, so the same groups would use up every call.
      taken, lanes_left = taken + count, lanes_left - (blocked and 0 or 1)
      if blocked or taken == wanted or lanes_left <= 0 then break end
    end
  end
  if taken > 0 and group.turn then groups.rotate(group) end
  return taken
end

-- Whether this worker may claim from the group: it has a lane in turn, nothing has paused it, and the worker serves it.
local function is_open(lease, group)
  if group.turns == 0 or (meta.paused and meta.paused[group.queue]) then return false end
  for _, spec in ipairs(group.limits) do
    if spec.keyed and limits.numbers(spec.name).paused then return false end
  end
  return leases.serves(lease.id, group)
end

-- Serves a group of suspects, each of which must run in an otherwise empty process. One worker, the `drainer`, stops
-- claiming until it is empty, while the others go on. Returns whether this worker is to claim nothing more.
local function serve_suspect(lease, group)
  if lease.running == 0 then
    group.drainer = nil
    lease.alone = serve_group(lease, group, 1) > 0 or nil
    group.permit_due = groups.blocked[group.id] ~= NEVER and groups.blocked[group.id] or nil
    return lease.alone
  end
  -- Emptying a worker for a suspect that its limits hold back would only delay other jobs.
  local could_start = now >= (group.permit_due or 0) and shared_slots(group) > 0
  if could_start and not (group.drainer and db.leases:get(group.drainer)) then group.drainer = lease.id end
  return group.drainer == lease.id
end

-- Divides the free slots among the groups of one priority, and repeats that while some can take more. Returns how many
-- slots are still free.
local function serve_level(lease, ids, free)
  local shares = {}
  while #ids > 0 and free > 0 do
    local wanting_more = {}
    for i, id in ipairs(ids) do
      local group = free > 0 and db.groups:get(id)
      if group and group.alone then
        if is_open(lease, group) and serve_suspect(lease, group) then return 0 end
      elseif group and (shares[id] or is_open(lease, group)) then
        shares[id] = shares[id] or fair_share(lease, group)
        local wanted = min(shares[id], ceil(free / (#ids - i + 1)))
        local taken = serve_group(lease, group, wanted)
        free, shares[id] = free - taken, shares[id] - taken
        if taken == wanted and shares[id] > 0 then wanting_more[#wanting_more + 1] = id end
        if shares[id] == 0 and group.turns > 0 then
          groups.hint(id)
          -- The workers for whom a share was left may be gone, so this one soon looks again.
          claim.look_again = min(claim.look_again, now + buckets.GRACE)
        end
      end
    end
    ids = wanting_more
  end
  return free
end

-- Claims up to `free` jobs for the lease, and attaches their entries. It leaves its results in these fields of `claim`:
--   grants       The `Grant`s, in the order of the attached entries.
--   fields       The field of `keys.held` under which each entry is kept.
--   headers      The ids of the batches whose headers the worker lacks.
--   look_again   When the worker should claim again, even if nothing wakes it.
function claim.fill(lease, free)
  claim.grants = {}
  claim.fields = {}
  claim.headers = {}
  claim.look_again = NEVER
  lanes_left, known_batches = 4 * STEP, {}
  bytes_left, blocked_groups = STEP_BYTES, 0
  for _, id in ipairs(args.known_batches or {}) do known_batches[id] = true end

  -- With very short jobs, dividing a claim among lanes takes longer than running the jobs. So each lane then gets a
  -- whole claim in its turn, which makes a batch over 10 keys 1.4 times as fast.
  whole_turns = lease.running == 0 and now - (lease.filled or 0) < QUICK
  if lease.running == 0 then lease.alone = nil end
  if lease.alone then free = 0 end
  local levels = free > 0 and groups.ready() or {}
  for _, ids in ipairs(levels) do free = serve_level(lease, ids, free) end
  if lanes_left <= 0 then claim.look_again = now end

  if free > 0 then
    call('ZADD', keys.idle, lease.running, lease.id)
    return
  end
  if #claim.grants > 0 then lease.filled = #claim.fields == lease.running and now or nil end
  call('ZREM', keys.idle, lease.id)
  for _, ids in ipairs(levels) do
    -- This worker is full, so others are woken for the work that it left and for permits that come due.
    for i = 1, min(#ids, 8) do groups.hint(ids[i]) end
  end
  for id, look_again in pairs(groups.blocked) do
    if look_again < NEVER then groups.blocked[id] = nil end
  end
  claim.look_again = NEVER
end
