#!lua flags=allow-oom
-- Cancels, retries or deletes a batch. This only marks the batch, and its timer then moves the items in steps.
--
-- Takes:
--   action   'cancel', 'retry' or 'delete'.
--   name     The batch's name.
--   token    A random text, by which a delete that is repeated recognises its own tombstone.
-- Gives `changed`, the number of items that the action concerns, or a refusal.

-- luacheck: read globals batches keys
-- luacheck: read globals args call refusal

local batch, problem = batches.find(args.name)
if not batch then return call('GET', keys.gone(args.name)) == args.token and {changed = 0} or problem end

local unfinished = batch.total - batch.succeeded - batch.failed - batch.cancelled
if args.action == 'delete' then
  batches.delete(batch, args.token)
  return {changed = batch.total}
elseif args.action == 'cancel' then
  if not batch.ended then batches.stop(batch, 'cancelled') end
  return {changed = unfinished}
elseif batch.streamed then
  return refusal('InvalidInput', string.format(
    "batch '%s' belongs to a run or a map, which keeps its results itself; use --retry-failed", batch.name))
end
-- A cancel was going to end every unfinished item. A stop for failures spares those that are running.
local being_cancelled = batch.stopped == 'cancelled' and unfinished
  or batch.sweeping and batch.waiting + batch.delayed or 0
local again = batch.failed - (batch.stand_ins or 0) + batch.cancelled + being_cancelled
if again > 0 or (batch.stopped and not batch.ended) then batches.reopen(batch) end
return {changed = again}
