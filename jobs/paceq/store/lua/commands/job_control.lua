#!lua flags=allow-oom
-- Cancels, retries or deletes single jobs.
--
-- Takes: action, ids.
-- Gives: how many it found, and how many it changed.

-- luacheck: read globals keys singles
-- luacheck: read globals args call max

local act = ({cancel = singles.cancel, retry = singles.retry, delete = singles.delete})[args.action]
local found, changed = 0, 0
for _, id in ipairs(args.ids) do
  found = found + max(call('HEXISTS', keys.jobs, id), call('EXISTS', keys.done(id)))
  if act(id) then changed = changed + 1 end
end
return {found = found, changed = changed}
