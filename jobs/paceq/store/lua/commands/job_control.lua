#!lua flags=allow-oom
-- Cancels, retries or deletes single jobs.
--
-- Takes:
--   action   'cancel', 'retry' or 'delete'.
--   ids      The jobs' ids.
-- Gives `found`, the number of those jobs that exist, and `changed`, the number that the action changed.

-- luacheck: read globals keys singles
-- luacheck: read globals args call max

local act = ({cancel = singles.cancel, retry = singles.retry, delete = singles.delete})[args.action]
local found, changed = 0, 0
for _, id in ipairs(args.ids) do
  found = found + max(call('HEXISTS', keys.jobs, id), call('EXISTS', keys.done(id)))
  if act(id) then changed = changed + 1 end
end
return {found = found, changed = changed}
