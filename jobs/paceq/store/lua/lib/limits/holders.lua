-- Decides which declarations of a limit count, when the limit is contested, which means declared in more than one way.
--
-- Without this, the jobs that old code left in a queue would keep its stricter numbers in force after a deploy. Each
-- declaration has a holder, which is the first of these that uses it:
--   worker    A live worker whose code has it.
--   acquire   A live process that waits in `acquire` with it, or is inside that block.
--   batch     An unfinished batch that was given these numbers as its own.
--   queued    Jobs that carry it from their producer's code. This does not count beside any worker or acquire.
-- A run whose workers are gone holds nothing, since none of its items can start.
--
-- Holders are found by a census of the records of workers, batches and groups. They cannot be counted as those come and
-- go, because processes of an earlier release change the same records. A census is costly, so its answer is kept on the
-- limit as its `review`.

-- luacheck: globals holders meta
-- luacheck: read globals keys limits
-- luacheck: read globals call db each_call now short_hash

-- The seconds for which a review is trusted, if nothing is seen to change.
local REVIEW = 1
local RANK = {worker = 1, acquire = 2, batch = 3, queued = 4}

-- What this call has found out: the result of `take_census`, and that of `fleet_digest`.
local census, fleet
function holders.forget()
  census, fleet = nil, nil
end
each_call(holders.forget)

-- Visits every record of a table as it stands in this call, without having them all written back.
local function each_record(records, visit)
  local stored = call('HGETALL', records.key)
  for i = 1, #stored, 2 do
    if records.loaded[stored[i]] == nil then visit(cmsgpack.unpack(stored[i + 1])) end
  end
  for _, record in pairs(records.loaded) do
    if record then visit(record) end
  end
end

-- Returns a digest of the ids of all leases, which changes when a process comes or goes.
local function fleet_digest()
  fleet = fleet or short_hash(call('HKEYS', keys.leases))
  return fleet
end

-- The limit that a batch was given by `rate`, `concurrency` or `share`, or false. It is the one item of `limits` in
-- the batch's header, which cannot be decoded whole because it also holds users' bytes.
local function own_limit(batch)
  if batch.own_limit == nil then
    local header = call('HGET', keys.headers, batch.id) or ''
    local start = header:match('^.*\166limits\145()')
    batch.own_limit = start and select(2, cmsgpack.unpack_one(header, start - 1)) or false
  end
  return batch.own_limit
end

-- The holders of every limit, by its name and then by signature. Each has a `kind`, and says `who` it is.
local function take_census()
  local found, served, private, runners, dead = {}, {}, {}, {}, {}
  local function note(spec, kind, who)
    local signature = limits.signature(spec)
    found[spec.name] = found[spec.name] or {}
    local known = found[spec.name][signature]
    if not known or RANK[kind] < RANK[known.kind] then found[spec.name][signature] = {kind = kind, who = who} end
  end

  each_record(db.workers, function(worker)
    local who = worker.host .. ':' .. worker.pid
    for _, spec in ipairs(worker.limits) do note(spec, 'worker', who) end
    for _, actor in ipairs(worker.actors) do runners[actor] = who end
    for _, queue in ipairs(worker.queues) do served[queue], private[queue] = true, worker.private and who end
  end)
  for _, id in ipairs(call('ZRANGE', keys.listed('unfinished'), 0, -1)) do
    local batch = db.batches:get(id)
    if batch and batch.streamed and not served[batch.queue] then
      dead[batch.queue] = true
    elseif batch and own_limit(batch) then
      note(batch.own_limit, 'batch', batch.name)
    end
  end
  each_record(db.groups, function(group)
    for _, spec in ipairs(not dead[group.queue] and group.limits or {}) do
      if private[group.queue] then
        note(spec, 'acquire', private[group.queue])
      elseif spec.name == group.actor and runners[group.actor] and limits.is_unbounded(spec) then
        -- A job that has lost its own `rate` or `concurrency` is sent with none, and its workers declare nothing.
        note(spec, 'worker', runners[group.actor])
      else
        note(spec, 'queued', group.actor)
      end
    end
  end)
  return found
end

function holders.is_contested(limit)
  return limit.declared and next(limit.declared, (next(limit.declared))) ~= nil
end

-- The holder of each of the limit's declarations that has one, by signature.
function holders.of(limit)
  census = census or take_census()
  return census[limit.id] or {}
end

-- Whether a review still holds: it is recent, and the same processes and declarations exist.
local function is_current(review, limit)
  if not review or now > review.expires or review.fleet ~= fleet_digest() then return false end
  for signature, users in pairs(review.users) do
    local declaration = limit.declared[signature]
    -- A declaration that a worker holds counts however many groups use it.
    if not declaration or (declaration.users ~= users and review.held[signature] ~= 'worker') then return false end
  end
  for signature in pairs(limit.declared) do
    if not review.users[signature] then return false end
  end
  return true
end

local function review(limit)
  local found, held, users, live = holders.of(limit), {}, {}, false
  for _, holder in pairs(found) do live = live or holder.kind == 'worker' or holder.kind == 'acquire' end
  for signature, declaration in pairs(limit.declared) do
    local kind = found[signature] and found[signature].kind
    users[signature] = declaration.users
    if not (live and kind == 'queued') then held[signature] = kind end
  end
  return {held = held, users = users, fleet = fleet_digest(), expires = now + REVIEW}
end

-- The declarations that count, as the keys of a table of signatures. If none has a holder, they all count.
function holders.counting(limit)
  if not holders.is_contested(limit) then
    limit.review = nil
    return limit.declared or {}
  end
  if not is_current(limit.review, limit) then limit.review = review(limit) end
  return next(limit.review.held) and limit.review.held or limit.declared
end

-- Called when a worker has come, gone or changed. Any contested limit may now be looser, so its parked lanes are woken.
function holders.reconsider()
  local contested = {}
  each_record(db.limits, function(limit)
    if holders.is_contested(limit) then contested[#contested + 1] = limit.id end
  end)
  for _, name in ipairs(contested) do
    limits.get(name).review = nil
    limits.changed(limits.get(name))
  end
  limits.forget_numbers()
end

-- Notices leases that an earlier release has opened or ended, since that release does not call `reconsider`.
function holders.watch()
  if now < (meta.watched or 0) + REVIEW then return end
  meta.watched = now
  if meta.fleet ~= fleet_digest() then
    meta.fleet = fleet_digest()
    holders.reconsider()
  end
end
