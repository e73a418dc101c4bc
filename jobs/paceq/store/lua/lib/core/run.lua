-- A call: run the script's body, then write back what changed.

-- The attachments, then the reply. They are not joined here, as Lua hashes every byte of each string that it makes.
local function answer(reply)
  attach(type(reply) == 'string' and reply or cmsgpack.pack(reply))
  return attached
end

-- A body returns a table, or a reply that is packed already.
local function run(body, writes, call_keys, call_words)
  begin(call_keys, call_words)
  if meta.format > FORMAT then
    return answer(refusal('StoreError', string.format(
      'this namespace holds data in format %d, and this paceq reads up to format %d: upgrade paceq',
      meta.format, FORMAT)))
  end
  local reply = body()
  if writes then
    -- In this order, since each step can leave work for the ones after it.
    batches.tidy()
    leases.wake_for_hints()
    lanes.tidy()
    groups.tidy()
    limits.tidy()
    buckets.save()
    -- WAIT covers only what its connection wrote, and a repeated call changes nothing. So one record is rewritten.
    if args.replicate then db.meta.stored.meta = nil end
    for _, each in pairs(db) do each:save() end
  end
  return answer(reply)
end
