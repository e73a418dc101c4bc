#!lua flags=no-writes
-- Reads one batch, and some of its outcomes.
--
-- Takes:
--   name       The batch's name.
--   index      Optional. The item whose outcome is wanted.
--   failures   Optional. The most outcomes of failed items to give, lowest index first.
-- Gives the batch's record and its `first_error`, with the outcomes attached, or a refusal.

-- luacheck: read globals batches entries keys payloads
-- luacheck: read globals args attach call

local batch, problem = batches.find(args.name)
if not batch then return problem end

local bytes = 0
for _, index in ipairs(args.failures and call('ZRANGE', keys.failed(batch.id), 0, args.failures - 1) or {args.index}) do
  local finished = bytes < 2 ^ 19 and call('HGET', keys.outcomes(batch.id), index)
  bytes = bytes + (finished and payloads.finished_size(finished) or 0)
  if finished and (args.index or entries.state_of_finished(finished) == 'failed') then attach(finished) end
end
batch.abandoned = batches.is_abandoned(batch)
local first_error = batch.has_error and call('GET', keys.first_error(batch.id))
batch.first_error = first_error and cmsgpack.unpack(first_error) or nil
return batch
