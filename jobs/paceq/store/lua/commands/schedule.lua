#!lua
-- Looks at a cron schedule, and fires it if no other worker has fired it for that time.
--
-- Takes: name; to fire, also due and send, with the entry as a blob.
-- Gives: time, by the store's clock; last, up to when the schedule has been dealt with; full if the run was skipped.

-- luacheck: read globals keys singles
-- luacheck: read globals args call next_blob now

local REMEMBERED = 30 * 86400 -- after the last look by any worker

local key = keys.schedule(args.name)
local last, full = tonumber(call('GET', key)) or math.floor(now), nil
if args.due and last < args.due and args.due <= now then
  full = not singles.send(args.send, next_blob()) or nil
  last = args.due
end
call('SET', key, string.format('%d', last), 'EX', REMEMBERED)
return {time = now, last = last, full = full}
