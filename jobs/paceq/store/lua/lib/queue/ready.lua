-- Keeps the rotation of groups, `keys.ready`, and reads it for a claim, only as far as the claim needs.
--
-- The rotation is ordered by priority and then by turn. A worker that has to pass over many groups that it does not
-- serve gets a view, which is a copy of the rotation with only the groups that it serves. Workers that have the same
-- queues and actors share one. Most fleets need none, and then pay nothing for them.
--
-- Each change to the rotation is made to the views too. Processes of an earlier release do not do that, so a view is
-- trusted only for a short term. After that its workers read the rotation again, and make a new view if need be.

-- luacheck: globals meta ready
-- luacheck: read globals keys leases
-- luacheck: read globals NEVER call ceil db each_call max min now short_hash

-- The bounds on a view's term, in seconds. Between them it lasts a second for each PER_SECOND groups in the rotation,
-- so that making views takes a small and fixed share of Redis's time.
local SHORTEST, LONGEST, PER_SECOND = 2, 30, 500
-- The seconds for which the keys of a view outlive their last write.
local KEEP = 4 * LONGEST
-- How many groups a claim reads at first, beyond one for each free slot.
local SPARE = 8

-- The ids of the current views by queue, as read in this call.
local views

-- The state of the current claim's reading:
--   source     The key of the rotation, or of the worker's view.
--   size       How many members to read.
--   listed     The members and their priorities, as last read. It is nil if they must be read again.
--   position   The index in `listed` of the next member.
--   given      The set of the ids that the claim has been given.
local source, size, listed, position, given
each_call(function() views, listed, given = {}, nil, {} end)

-- Returns what stands for the group in the rotation. Members that have the same score sort as text, so the turn in
-- front of the id puts them in order.
function ready.member(group)
  return group.turn .. group.id
end

function ready.id_of(member)
  return member:sub(17)
end

local function views_of(queue)
  if now >= (meta.viewed_until or 0) then return {} end
  views[queue] = views[queue] or call('ZRANGE', keys.views(queue), now, '+inf', 'BYSCORE')
  return views[queue]
end

local function add_to_view(view, group)
  call('ZADD', keys.view(view), group.priority, ready.member(group))
  call('EXPIRE', keys.view(view), KEEP)
end

function ready.add(group)
  call('ZADD', keys.ready, group.priority, ready.member(group))
  for _, view in ipairs(views_of(group.queue)) do
    if leases.serves(view, group) then add_to_view(view, group) end
  end
end

function ready.remove(group)
  call('ZREM', keys.ready, ready.member(group))
  for _, view in ipairs(views_of(group.queue)) do call('ZREM', keys.view(view), ready.member(group)) end
end

-- Makes a view for the workers that serve these `names`, of which `queues` are queues. Returns the end of its term.
local function make_view(view, names, queues)
  for _, name in ipairs(names) do call('SADD', keys.serves(view), name) end
  call('EXPIRE', keys.serves(view), KEEP)
  call('DEL', keys.view(view))
  local members = call('ZRANGE', keys.ready, 0, -1)
  for _, member in ipairs(members) do
    local group = db.groups:get(ready.id_of(member))
    if leases.serves(view, group) then add_to_view(view, group) end
  end

  local ends = ceil(now + min(LONGEST, max(SHORTEST, #members / PER_SECOND)))
  for _, queue in ipairs(queues) do
    call('ZREMRANGEBYSCORE', keys.views(queue), '-inf', now)
    call('ZADD', keys.views(queue), ends, view)
    call('EXPIRE', keys.views(queue), KEEP)
  end
  meta.viewed_until, views = max(meta.viewed_until or 0, ends), {}
  return ends
end

-- Has the rest of this claim, and the lease's next claims, read a view.
function ready.use_view(lease)
  local names, queues = call('SMEMBERS', keys.serves(lease.id)), {}
  table.sort(names)
  for _, name in ipairs(names) do queues[#queues + 1] = name:match('^queue:(.*)$') end
  local view = short_hash(names)
  local ends = queues[1] and tonumber(call('ZSCORE', keys.views(queues[1]), view)) or 0
  lease.view, lease.view_until = view, ends > now and ends or make_view(view, names, queues)
  source, listed = keys.view(view), nil
end

-- Starts a claim's reading.
function ready.begin(lease, free)
  if now >= (lease.view_until or NEVER) then lease.view, lease.view_until = nil, nil end
  source, size = lease.view and keys.view(lease.view) or keys.ready, free + SPARE
end

-- Called when a group has come back to its earlier turn, where a claim that is under way may already have read.
function ready.read_again(group)
  listed, given[group.id] = nil, nil
end

-- Returns the ids of the next groups that the claim has not been given, all of one priority, or nil after the last.
function ready.next_level()
  while true do
    if not listed then listed, position = call('ZRANGE', source, 0, size - 1, 'WITHSCORES'), 1 end
    local ids, priority = {}, nil
    while listed[position] and (not priority or listed[position + 1] == priority) do
      local id = ready.id_of(listed[position])
      if not given[id] then given[id], ids[#ids + 1], priority = true, id, listed[position + 1] end
      position = position + 2
    end
    if priority then return ids end
    if #listed < 2 * size then return nil end
    size, listed = 2 * size, nil
  end
end

-- Returns the ids of the first `count` groups of what the claim reads, and whether there are more.
function ready.first(count)
  local members, ids = call('ZRANGE', source, 0, count), {}
  for i = 1, min(#members, count) do ids[i] = ready.id_of(members[i]) end
  return ids, #members > count
end
