-- A gate groups the lanes of one queue, actor, priority and list of limits. Claims rotate over gates, so what
-- a claim costs does not depend on how many lanes or jobs there are.
--
-- A gate is `unresolved` when its jobs' limits are not known yet (a worker will work them out and move them),
-- and `alone` when its jobs are suspected of killing their process.

local rotated
each_call(function()
  -- An idle worker is woken for each hinted gate when the call ends, unless the gate was found blocked.
  gates.hinted, gates.blocked, rotated = {}, {}, 0
end)

function gates.open(route, alone)
  local specs = route.limits or {}
  local identity = {route.queue, route.actor, route.priority, route.keep, route.unresolved or false, alone or false}
  for _, spec in ipairs(specs) do
    identity[#identity + 1] =
      {spec.name, limits.signature(spec), spec.keyed or false, spec.weighted or false, spec.slotless or false}
  end
  local id = short_hash(identity)
  local gate = db.gates:get(id)
  if not gate then
    gate = db.gates:put({
      id = id, queue = route.queue, actor = route.actor, priority = route.priority, keep = route.keep,
      limits = specs, unresolved = route.unresolved, alone = alone, waiting = 0, delayed = 0, running = 0, turns = 0,
    })
    limits.declare(specs, 1)
  end
  return gate
end

-- Takes a blocked gate out of the rotation until it is hinted, or until `time`. It keeps its turn.
function gates.rest(gate, time)
  gate.resting = true
  call('ZREM', keys.ready, gate.turn .. gate.id)
  timers.set('gate', gate.id, min(time, now + 0.8)) -- so a change of its limit still acts within a second
end

local function rouse(gate)
  if gate and gate.resting then
    gate.resting = nil
    timers.clear('gate', gate.id)
    call('ZADD', keys.ready, gate.priority, gate.turn .. gate.id)
  end
end

function gates.hint(gate_id)
  rouse(db.gates:get(gate_id))
  gates.hinted[gate_id] = true
end
timers.handlers.gate = gates.hint

-- Puts the gate behind the others of its priority, or out of the rotation if it has no lane in turn.
function gates.rotate(gate)
  rouse(gate)
  if gate.turn then call('ZREM', keys.ready, gate.turn .. gate.id) end
  rotated = rotated + 1
  -- Members of equal score sort as text, so a time in front of the id orders them.
  gate.turn = gate.turns > 0 and string.format('%016.0f', now * 1e6 + rotated) or nil
  if gate.turn then call('ZADD', keys.ready, gate.priority, gate.turn .. gate.id) end
end

-- The ids of the gates that have a lane in turn: a list for each priority, most urgent first.
function gates.ready()
  local listed, levels, priority = call('ZRANGE', keys.ready, 0, -1, 'WITHSCORES'), {}, nil
  for i = 1, #listed, 2 do
    if listed[i + 1] ~= priority then levels[#levels + 1], priority = {}, listed[i + 1] end
    table.insert(levels[#levels], listed[i]:sub(17))
  end
  return levels
end

function gates.tidy()
  for id, gate in pairs(db.gates.loaded) do
    if gate and gate.waiting + gate.delayed + gate.running == 0 then
      limits.declare(gate.limits, -1)
      db.gates:drop(id)
    end
  end
end
