-- Batches. A batch's record has an id of its own beside the public one, so that an outcome that arrives after a
-- delete cannot land in a new batch of the same name.
--
-- A batch is `sealed` once all its items are stored, `stopped` by a cancel or by failures, and `ended` when every
-- item has an outcome. A `streamed` one has a single collector, which frees outcomes as it reads them.

local TOMBSTONE = 30 * 86400

local changed
each_call(function() changed = {} end)

-- Its timer fires only while something runs.
function batches.has_expired(batch)
  return batch.ended and not batch.streamed and batch.ended + batch.keep <= now
end

function batches.find(name)
  local id = call('HGET', keys.names, name)
  local batch = id and db.batches:get(id)
  if batch and not batches.has_expired(batch) then return batch end
  if batch or call('EXISTS', keys.gone(name)) == 1 then
    return nil, refusal('Expired', string.format("batch '%s' has expired or was deleted", name)), batch
  end
  return nil, refusal('NotFound', string.format("no batch has the id '%s'", name))
end

function batches.is_running(id)
  local batch = db.batches:get(id)
  return batch and not batch.stopped
end

local function producer_given_up_at(batch)
  return max(batch.heard + PRODUCER_SILENCE, leases.patient_until(batch.heard, PRODUCER_SILENCE))
end

function batches.is_abandoned(batch)
  if batch.sealed then return false end
  return batch.abandoned or now >= producer_given_up_at(batch)
end

-- Has `review` look at the batch when the script ends.
function batches.touch(batch)
  changed[batch.id] = batch
end

-- The batch that a producer is filling, having stored `offset` items; or nil and why it cannot go on.
function batches.check_writer(id, writer, offset)
  local batch = db.batches:get(id)
  if not batch or batch.deleted or batch.total < offset then
    return nil, refusal('StoreError', 'the batch was deleted, or the store lost it in a restart or failover')
  end
  if batch.writer ~= writer then
    return nil, refusal('InvalidInput', string.format("another submit has taken over batch '%s'", batch.name))
  end
  batch.heard = now
  batches.touch(batch)
  return batch
end

-- Cancels what has not started. `why` is 'cancelled' or 'failures'.
function batches.stop(batch, why)
  batch.stopped, batch.sweeping, batch.requeue_from = why, true, nil
  batch.trial = nil -- A retry by an earlier release would carry it on.
  if why == 'cancelled' and batch.running > 0 then leases.signal_cancel(batch.id) end
  batches.touch(batch)
end

function batches.record(id, state, ids, list, results)
  local batch = db.batches:get(id)
  if not batch or batch.deleted then return end
  local fields = {}
  for i, index in ipairs(ids) do
    fields[2 * i - 1], fields[2 * i] = index, entries.finished(list[i], results[i])
  end
  set_fields(keys.outcomes(id), fields)
  if state ~= 'succeeded' and not batch.streamed then
    for i, index in ipairs(ids) do fields[2 * i] = index end
    call('ZADD', keys.failed(id), unpack(fields))
  end
  batch[state] = batch[state] + #ids
  batch.started, batch.recorded = batch.started or now, now
  if state == 'succeeded' then
    batch.streak = 0
  elseif state == 'failed' then
    batch.streak, batch.strikes = batch.streak + #ids, batch.strikes + #ids
    local too_many = batch.streak >= (batch.max_streak or NEVER) or batch.strikes >= (batch.max_failures or NEVER)
    if too_many and not batch.stopped then batches.stop(batch, 'failures') end
  end
  batches.touch(batch)
end

-- An attempt at an item raised `error`, an `Error` of outcome.py. Returns the lane in which the item goes on.
function batches.note_error(lane, error)
  local batch = db.batches:get(lane.batch)
  if not batch or batch.deleted then return lane end
  if error[3] ~= '' and not batch.has_error then
    batch.has_error = true
    call('SET', keys.first_error(batch.id), cmsgpack.pack(error), 'EX', 86400)
  end
  batches.touch(batch)
  return trials.count_failure(batch, lane, error[1])
end

-- Sends the batch's `on_done`, once for each time that it ends.
function batches.call_back(batch)
  if batch.on_done and not batch.called_back then
    singles.follow_up(batch.on_done, call('HGET', keys.headers, batch.id .. ':on_done'))
    -- A batch whose submit stopped half way never counts as ended, so this marks that its ending was told.
    batch.called_back = not batch.sealed or nil
  end
end

function batches.delete(batch, token)
  if not batch.ended then batches.call_back(batch) end
  batches.stop(batch, 'cancelled')
  batch.deleted = true
  limits.forget_batch(batch)
  call('HDEL', keys.names, batch.name)
  call('HDEL', keys.headers, batch.id, batch.id .. ':on_done')
  call('UNLINK', keys.outcomes(batch.id), keys.failed(batch.id), keys.first_error(batch.id))
  -- In step with `keep`, or short-lived batches would leave far more marks than results.
  local marked = min(TOMBSTONE, max(60, 4 * batch.keep))
  if not batch.streamed then call('SET', keys.gone(batch.name), token or '', 'PX', milliseconds(marked)) end
end

-- Has the batch's timer queue its failed and cancelled items again, a step at a time.
function batches.reopen(batch)
  batch.requeue_from, batch.ended, batch.called_back = 0, nil, nil
  call('PERSIST', keys.outcomes(batch.id))
  call('PERSIST', keys.failed(batch.id))
  batches.touch(batch)
end

local function requeue_step(batch)
  if batch.requeue_from == 0 then
    batch.stopped, batch.streak, batch.strikes, batch.has_error = nil, 0, 0, nil
    trials.begin(batch)
  end
  local failed, outcomes = keys.failed(batch.id), keys.outcomes(batch.id)
  local ids = call('ZRANGE', failed, batch.requeue_from, '+inf', 'BYSCORE', 'LIMIT', 0, timers.budget)
  -- The cursor keeps an item that fails again meanwhile from being queued a second time.
  batch.requeue_from = #ids == timers.budget and ids[#ids] + 1 or nil
  timers.budget = timers.budget - #ids
  if #ids == 0 then return end
  local again, list = {}, {}
  for i, finished in ipairs(call('HMGET', outcomes, unpack(ids))) do
    if not entries.is_stand_in(finished) then
      local state = entries.state_of_finished(finished)
      batch[state], again[#again + 1], list[#list + 1] = batch[state] - 1, ids[i], entries.renewed(finished)
    end
  end
  if #again == 0 then return end
  call('ZREM', failed, unpack(again))
  call('HDEL', outcomes, unpack(again))
  jobs.queue(jobs.unresolved_lane(batch, batch.id), list)
end

local function expiry(batch)
  if batch.streamed then return max(batch.heard + batch.keep, leases.patient_until(batch.heard)) end
  if batch.sealed then return batch.ended and batch.ended + batch.keep end
  -- Its producer may be slow or dead. What it stored was accepted all the same.
  local quiet = max(batch.heard + PRODUCER_SILENCE, batch.recorded or 0)
  return batches.is_drained(batch) and max(quiet + batch.keep, leases.patient_until(batch.heard, PRODUCER_SILENCE))
end

function timers.handlers.batch(id)
  local batch = db.batches:get(id)
  if batch.sweeping then
    batch.sweeping = not lanes.sweep(id, jobs.cancel) or nil
  elseif batch.requeue_from then
    requeue_step(batch)
  elseif (expiry(batch) or NEVER) <= now then
    batches.delete(batch)
  end
  batches.touch(batch)
end

function batches.is_drained(batch)
  return batch.succeeded + batch.failed + batch.cancelled == batch.total and not batch.requeue_from
end

-- Files the batch for inspections, so that they need not read every batch that has ended.
local function relist(batch)
  local stage = batch.deleted and 'deleted' or batch.ended and 'ended' or 'unfinished'
  local failing = batch.failed > 0 and not (batch.deleted or batch.streamed)
  if stage == batch.listed and failing == batch.failing then return end
  batch.listed, batch.failing = stage, failing
  local lists = {unfinished = stage == 'unfinished', ended = stage == 'ended', failing = failing}
  for name, belongs in pairs(lists) do
    local key = keys.listed(name)
    if belongs then call('ZADD', key, batch.ended or now, batch.id) else call('ZREM', key, batch.id) end
  end
end

local function review(batch)
  if not batch.stopped then batch.called_back = nil end -- A retry by an earlier release leaves it set.
  if trials.is_lost(batch) and not batch.requeue_from and batch.waiting + batch.delayed > 0 then
    batches.stop(batch, 'failures')
  end
  if batch.sealed and not batch.ended and not batch.deleted and batches.is_drained(batch) then
    batch.ended = now
    batches.call_back(batch)
    if not batch.streamed then
      call('PEXPIRE', keys.outcomes(batch.id), milliseconds(batch.keep))
      call('PEXPIRE', keys.failed(batch.id), milliseconds(batch.keep))
    end
  end
  -- A batch that was stopped before it was sealed is over once its producer has gone too.
  local awaits_producer = batch.stopped and not (batch.sealed or batch.deleted) and batches.is_drained(batch)
  if awaits_producer and batches.is_abandoned(batch) then batches.call_back(batch) end
  relist(batch)
  inbox.notify('batch:' .. batch.id, function(wanted)
    return batch.ended or batch.deleted or wanted == 'any' or call('HEXISTS', keys.outcomes(batch.id), wanted) == 1
      or ((batch.stopped or batch.abandoned) and batches.is_drained(batch))
  end)

  local due = (batch.sweeping or batch.requeue_from) and now or not batch.deleted and expiry(batch)
  if awaits_producer and batch.on_done and not batch.called_back then due = min(due, producer_given_up_at(batch)) end
  if due then timers.set('batch', batch.id, due) else timers.clear('batch', batch.id) end
  if batch.deleted and not batch.sweeping then db.batches:drop(batch.id) end
end

function batches.tidy()
  for _, batch in pairs(changed) do review(batch) end
  changed = {}
end

-- The `Progress` of records.py.
function batches.progress(batch)
  return {
    total = batch.total, succeeded = batch.succeeded, failed = batch.failed, cancelled = batch.cancelled,
    running = batch.running, delayed = batch.delayed, sealed = batch.sealed, stopped = batch.stopped,
    ended = batch.ended and true, abandoned = batches.is_abandoned(batch), actor = batch.actor,
    streamed = batch.streamed, requeuing = batch.requeue_from and true, has_error = batch.has_error,
  }
end
