#!lua
-- Adds a chunk of items to a batch. Repeating a chunk adds nothing.
--
-- Takes: id, writer, offset (items stored before), digest (of those and these), route,
--        parts ({keys, count}, with their entries as blobs), rejected (a count, with an entry and a result each),
--        full (see memory.lua).

-- luacheck: read globals batches entries groups jobs lanes memory
-- luacheck: read globals args next_blob

local batch, problem = batches.check_writer(args.id, args.writer, args.offset)
if not batch then return problem end
if args.offset < batch.total then return {} end
if args.full and not memory.takes_chunk(batch) then return memory.refusal() end

for _, part in ipairs(args.parts) do
  local list = {}
  for i = 1, part.count do list[i] = next_blob() end
  jobs.queue(lanes.open(groups.open(args.route), batch.id, part.keys), list)
  batch.total = batch.total + part.count
end
for _ = 1, args.rejected do
  local packed, result = next_blob(), next_blob()
  batches.record(batch.id, 'failed', {entries.id(packed)}, {packed}, {result})
  if entries.is_stand_in(entries.finished(packed, result)) then batch.stand_ins = (batch.stand_ins or 0) + 1 end
end
batch.total, batch.digest = batch.total + args.rejected, args.digest
return {}
