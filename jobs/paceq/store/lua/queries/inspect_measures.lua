#!lua flags=no-writes
-- Takes: series and fields, to read those cells of each; or pool, to list its series.
-- Gives: the time and the names, with each cell attached in order, or nil where there is none.

-- luacheck: read globals keys
-- luacheck: read globals args attach call now

for _, series in ipairs(args.series or {}) do
  for _, cell in ipairs(call('HMGET', keys.measures(series), unpack(args.fields))) do attach(cell or '\192') end
end
return {now = now, names = args.pool and call('ZRANGE', keys.measured(args.pool), 0, -1) or nil}
