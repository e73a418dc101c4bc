#!lua flags=allow-oom
-- Frees the outcomes that a streamed batch's collector has received, and gives it others, in any order.
--
-- Takes:
--   name      The batch's name.
--   free      The indexes of the outcomes to delete.
--   count     The most outcomes to give.
--   address   Optional. Where to send a wake-up, if there is no outcome yet.
-- Gives a `Page` with the outcomes attached, or a refusal.

-- luacheck: read globals batches inbox keys payloads
-- luacheck: read globals PAGE_BYTES args attach call

local batch, problem = batches.find(args.name)
if not batch then return problem end
local has_references = payloads.has_any(batch)
if #args.free > 0 then
  if has_references then payloads.free_outcomes(batch, args.free) end
  call('HDEL', keys.outcomes(batch.id), unpack(args.free))
end

local found = call('HRANDFIELD', keys.outcomes(batch.id), args.count, 'WITHVALUES')
local size = 0
for i = 2, #found, 2 do
  attach(found[i])
  size = size + (has_references and payloads.finished_size(found[i]) or #found[i])
  if size >= PAGE_BYTES then break end
end
if #found == 0 then inbox.watch('batch:' .. batch.id, 'any') end
return {progress = batches.progress(batch)}
