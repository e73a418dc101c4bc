#!lua flags=no-writes
-- Reads the history that commands/measure.lua keeps.
--
-- Takes:
--   series, fields   Optional. The series to read, and the fields to read from each.
--   pool             Optional. A pool whose series are to be listed.
-- Gives `now` and the pool's `names`. Each field of each series is attached in order, as nil where it is not set.

-- luacheck: read globals keys
-- luacheck: read globals args attach call now

for _, series in ipairs(args.series or {}) do
  for _, cell in ipairs(call('HMGET', keys.measures(series), unpack(args.fields))) do attach(cell or '\192') end
end
return {now = now, names = args.pool and call('ZRANGE', keys.measured(args.pool), 0, -1) or nil}
