#!lua flags=no-writes
-- Reads one page of a list of batches, either as a step of a scan or counting from the latest.
--
-- Takes:
--   list           'unfinished', 'ended' or 'failing'.
--   cursor         The cursor of a scan, which starts at '0'.
--   start, count   With no cursor, how many of the latest batches to skip and how many to read.
-- Gives a `Scanned`, with the batches' records attached.

-- luacheck: read globals batches keys
-- luacheck: read globals args attach call db now

local key, ids, cursor = keys.listed(args.list), {}, nil
if args.cursor then
  local scanned = call('ZSCAN', key, args.cursor, 'COUNT', 100)
  cursor = scanned[1]
  for i = 1, #scanned[2], 2 do ids[#ids + 1] = scanned[2][i] end
elseif args.count > 0 then
  ids = call('ZRANGE', key, args.start, args.start + args.count - 1, 'REV')
end

for _, id in ipairs(ids) do
  local batch = db.batches:get(id)
  batch.abandoned = batches.is_abandoned(batch)
  if not batches.has_expired(batch) then attach(cmsgpack.pack(batch)) end
end
return {now = now, cursor = cursor, size = call('ZCARD', key)}
