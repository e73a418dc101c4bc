-- A group holds the lanes of one queue, actor, priority and list of limits. Claims rotate over groups, so what
-- a claim costs does not depend on how many lanes or jobs there are.
--
-- A group is `unresolved` when its jobs' limits are not known yet (a worker will work them out and move them),
-- and `alone` when its jobs are suspected of killing their process.

-- luacheck: globals groups timers
-- luacheck: read globals keys limits
-- luacheck: read globals call db each_call min now short_hash

local rotated
each_call(function()
  -- An idle worker is woken for each hinted group when the call ends, unless the group was found blocked.
  groups.hinted, groups.blocked, rotated = {}, {}, 0
end)

function groups.open(route, alone)
  local specs = route.limits or {}
  local identity = {route.queue, route.actor, route.priority, route.keep, route.unresolved or false, alone or false}
  for _, spec in ipairs(specs) do
    identity[#identity + 1] =
      {spec.name, limits.signature(spec), spec.keyed or false, spec.weighted or false, spec.slotless or false}
  end
  local id = short_hash(identity)
  local group = db.groups:get(id)
  if not group then
    group = db.groups:put({
      id = id, queue = route.queue, actor = route.actor, priority = route.priority, keep = route.keep,
      limits = specs, unresolved = route.unresolved, alone = alone, waiting = 0, delayed = 0, running = 0, turns = 0,
    })
    limits.declare(specs, 1)
  end
  return group
end

-- Takes a blocked group out of the rotation until it is hinted, or until `time`. It keeps its turn.
function groups.rest(group, time)
  group.resting = true
  call('ZREM', keys.ready, group.turn .. group.id)
  timers.set('gate', group.id, min(time, now + 0.8)) -- so a change of its limit still acts within a second
end

local function stop_resting(group)
  if group and group.resting then
    group.resting = nil
    timers.clear('gate', group.id)
    call('ZADD', keys.ready, group.priority, group.turn .. group.id)
  end
end

function groups.hint(group_id)
  stop_resting(db.groups:get(group_id))
  groups.hinted[group_id] = true
end
timers.handlers.gate = groups.hint

-- Puts the group behind the others of its priority, or out of the rotation if it has no lane in turn.
function groups.rotate(group)
  stop_resting(group)
  if group.turn then call('ZREM', keys.ready, group.turn .. group.id) end
  rotated = rotated + 1
  -- Members of equal score sort as text, so a time in front of the id orders them.
  group.turn = group.turns > 0 and string.format('%016.0f', now * 1e6 + rotated) or nil
  if group.turn then call('ZADD', keys.ready, group.priority, group.turn .. group.id) end
end

-- The ids of the groups that have a lane in turn: a list for each priority, most urgent first.
function groups.ready()
  local listed, levels, priority = call('ZRANGE', keys.ready, 0, -1, 'WITHSCORES'), {}, nil
  for i = 1, #listed, 2 do
    if listed[i + 1] ~= priority then levels[#levels + 1], priority = {}, listed[i + 1] end
    table.insert(levels[#levels], listed[i]:sub(17))
  end
  return levels
end

function groups.tidy()
  for id, group in pairs(db.groups.loaded) do
    if group and group.waiting + group.delayed + group.running == 0 then
      limits.declare(group.limits, -1)
      db.groups:drop(id)
    end
  end
end
