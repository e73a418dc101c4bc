#!lua flags=allow-oom
-- Cancels, retries or deletes single jobs.
--
-- Takes:
--   action   'cancel', 'retry' or 'delete'.
--   ids      The jobs' ids.
-- Gives:
--   found    How many of those jobs exist.
--   changed  How many the action changed.
--   left     Optional. How many of the last ids it left for another call, once it had moved PAGE_BYTES.

-- luacheck: read globals keys singles
-- luacheck: read globals PAGE_BYTES args call

local act = ({cancel = singles.cancel, retry = singles.retry, delete = singles.delete})[args.action]
local seen, found, changed, bytes = 0, 0, 0, 0
for _, id in ipairs(args.ids) do
  if bytes >= PAGE_BYTES then break end
  local outcome_bytes = call('STRLEN', keys.done(id))
  seen, bytes = seen + 1, bytes + outcome_bytes + call('HSTRLEN', keys.entries, id)
  if outcome_bytes > 0 or call('HEXISTS', keys.jobs, id) == 1 then found = found + 1 end
  if act(id) then changed = changed + 1 end
end
return {found = found, changed = changed, left = seen < #args.ids and #args.ids - seen or nil}
