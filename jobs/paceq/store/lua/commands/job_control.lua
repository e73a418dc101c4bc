#!lua flags=allow-oom
-- Cancels, retries or deletes single jobs.
--
-- Takes: action, ids.
-- Gives: how many it found, and how many it changed.

local function delete(id)
  return singles.cancel(id, true) or singles.forget_outcome(id)
end

local act = ({cancel = singles.cancel, retry = singles.retry, delete = delete})[args.action]
local found, changed = 0, 0
for _, id in ipairs(args.ids) do
  found = found + max(call('HEXISTS', keys.jobs, id), call('EXISTS', keys.done(id)))
  if act(id) then changed = changed + 1 end
end
return {found = found, changed = changed}
