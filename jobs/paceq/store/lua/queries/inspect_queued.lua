#!lua flags=no-writes
-- Finds the lanes in which some single jobs are queued.
--
-- Takes:
--   ids   The jobs' ids.
-- Gives `now` and `lanes`, which has the lane's id for each job that is waiting or delayed, and '' for each other.

-- luacheck: read globals keys
-- luacheck: read globals args call now

local found = {}
for i, id in ipairs(args.ids) do
  found[i] = call('HEXISTS', keys.entries, id) == 1 and call('HGET', keys.jobs, id) or ''
end
return {now = now, lanes = found}
