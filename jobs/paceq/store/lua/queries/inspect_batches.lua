#!lua flags=no-writes
-- One step through a list of batches: a scan of all of it, or a stretch from its latest end.
--
-- Takes: list ('unfinished', 'ended' or 'failing'); cursor, or else start and count.
-- Gives: a `Scanned` of views.py, with the records attached.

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
