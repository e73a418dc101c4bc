#!lua flags=no-writes
-- Takes: ids, of single jobs.
-- Gives: now; lanes, with the lane of each job that is waiting or delayed, and '' for each other.

-- luacheck: read globals keys
-- luacheck: read globals args call now

local found = {}
for i, id in ipairs(args.ids) do
  found[i] = call('HEXISTS', keys.entries, id) == 1 and call('HGET', keys.jobs, id) or ''
end
return {now = now, lanes = found}
