-- The claim: filling a worker's free slots. Priority is strict; within one, groups take turns, and so do their lanes.

-- luacheck: globals claim groups
-- luacheck: read globals admit batches buckets entries jobs keys lanes leases limits memory rotation throttle trials
-- luacheck: read globals NEVER STEP STEP_BYTES args attach call ceil db max meta min now set_fields

local CROWD = 16 -- blocked groups that a claim looks at each time; further ones rest, if their limit is their own

local QUICK = 0.01 -- seconds

local lanes_left, bytes_left, known_batches, blocked_groups, whole_turns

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

-- Returns how many jobs it took, and whether the whole group is blocked.
local function serve_lane(lease, lane, group, wanted)
  if lane.batch and not batches.is_running(lane.batch) then
    rotation.withdraw(lane) -- the batch's sweep will empty it
    wanted = 0
  elseif lane.batch then
    wanted = min(wanted, trials.admit(db.batches:get(lane.batch), lane))
  end
  if wanted <= 0 then
    rotation.pass_wake_up(lane)
    return 0
  end
  if args.full and memory.holds_back(lane) then
    -- Such lanes may use only half of the call, as the groups behind them may be what frees memory.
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
      return 0, true -- it keeps its turn, and its wake-up
    end
  end
  rotation.pass_wake_up(lane)
  return grant.count, blocker and not blocker.key
end

-- The most that the group's shared limits could let run.
local function shared_slots(group)
  local free = group.waiting
  for _, spec in ipairs(group.limits) do
    if not (spec.keyed or spec.slotless) then free = min(free, buckets.free_slots(buckets.get(spec.name))) end
  end
  return free
end

-- A guide for dividing the group among lanes and workers.
local function room(group)
  return max(1, shared_slots(group))
end

-- A worker leaves their share to the workers that run nothing, or CPU-bound jobs would all land in one process.
local function fair_share(lease, group)
  local available, workers = room(group), 1
  for _, id in ipairs(available > 1 and call('ZRANGE', keys.idle, 0, 0, 'BYSCORE') or {}) do
    if id ~= lease.id and leases.serves(id, group) then workers = workers + 1 end
  end
  return workers > 1 and ceil(available / workers) or NEVER
end

local function serve_group(lease, group, wanted)
  local taken, blocked = 0, false
  while taken < wanted and group.turns > 0 and not blocked and lanes_left > 0 do
    local open = min(wanted - taken, room(group))
    local turns = call('ZRANGE', keys.turns(group.id), 0, open - 1)
    local each = whole_turns and open or ceil(open / #turns)
    for _, id in ipairs(turns) do
      local count
      count, blocked = serve_lane(lease, db.lanes:get(id), group, min(each, wanted - taken))
      -- A blocked group keeps its place. Were it counted, the same ones would use up every call.
      taken, lanes_left = taken + count, lanes_left - (blocked and 0 or 1)
      if blocked or taken == wanted or lanes_left <= 0 then break end
    end
  end
  if taken > 0 and group.turn then groups.rotate(group) end
  return taken
end

local function is_open(lease, group)
  if group.turns == 0 or (meta.paused and meta.paused[group.queue]) then return false end
  for _, spec in ipairs(group.limits) do
    if spec.keyed and limits.numbers(spec.name).paused then return false end
  end
  return leases.serves(lease.id, group)
end

-- A suspect runs in an empty process. One worker stops claiming until it is empty; the others go on.
-- Returns whether this worker is to claim nothing more.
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

-- Divides the free slots among the groups of one priority, again and again while some can take more.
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
          claim.look_again = min(claim.look_again, now + buckets.GRACE) -- in case those workers are gone
        end
      end
    end
    ids = wanting_more
  end
  return free
end

function claim.fill(lease, free)
  claim.grants = {} -- the `Grant`s of records.py; their entries are attached in the same order
  claim.fields = {} -- where the lease holds each of those entries
  claim.headers = {} -- ids of the batches whose headers the worker lacks
  claim.look_again = NEVER
  lanes_left, known_batches = 4 * STEP, {} -- to examine in this call, however many turn out to be blocked
  bytes_left, blocked_groups = STEP_BYTES, 0
  for _, id in ipairs(args.known_batches or {}) do known_batches[id] = true end

  -- If all of a full claim ended this soon, dividing the next among lanes would take longer than their turns do.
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
  -- This worker will not be back for what it left, nor for a permit that comes due.
  for _, ids in ipairs(levels) do
    for i = 1, min(#ids, 8) do groups.hint(ids[i]) end
  end
  for id, look_again in pairs(groups.blocked) do
    if look_again < NEVER then groups.blocked[id] = nil end
  end
  claim.look_again = NEVER
end
