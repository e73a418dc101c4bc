#!lua flags=no-writes
-- Reads one page of the single jobs that have failed, newest first.
--
-- Takes:
--   count    The most outcomes to give.
--   actor    Optional. Only this actor's jobs are given.
--   within   Optional. Only jobs that failed within this many seconds are given.
--   after    Optional. The cursor that the page before gave.
-- Gives `now`, and `after` if there may be more, with the outcomes attached.

-- luacheck: read globals keys payloads singles
-- luacheck: read globals NEVER args attach call now

local rank = 0
if args.after then
  local score, id = args.after:match('^(%S+) (.*)$')
  -- If that job has been retried or deleted meanwhile, go on from its time.
  rank = call('ZSCORE', keys.failures, id) == score and call('ZREVRANK', keys.failures, id) + 1
    or call('ZCOUNT', keys.failures, '(' .. score, '+inf')
end

local listed = call('ZRANGE', keys.failures, rank, rank + 99, 'REV', 'WITHSCORES')
local found, bytes, after = 0, 0, nil
for i = 1, #listed, 2 do
  if tonumber(listed[i + 1]) < now - (args.within or NEVER) then return {now = now} end
  if found == args.count or bytes > 2 ^ 19 then return {now = now, after = after} end
  local done = call('GET', keys.done(listed[i]))
  if done and (not args.actor or singles.origin(done).actor == args.actor) then
    attach(done)
    found, bytes = found + 1, bytes + payloads.finished_size(done) - #done
  end
  bytes, after = bytes + #(done or ''), listed[i + 1] .. ' ' .. listed[i]
end
return {now = now, after = #listed == 200 and after or nil}
