#!lua
-- Reads how far a cron schedule has fired. It also fires the schedule if asked, unless another worker has fired it for
-- that time.
--
-- Takes:
--   name    The schedule's name.
--   due     Optional. The time for which to fire it.
--   send    With `due`, the job's `Send`.
--   blobs   With `due`, the job's entry.
-- Gives `time`, by the store's clock; `last`, the time up to which the schedule has been dealt with; and `full`, if the
-- job was skipped because its backlog is full.

-- luacheck: read globals keys singles
-- luacheck: read globals args call next_blob now

-- The seconds for which a schedule is remembered after any worker last asked about it.
local REMEMBERED = 30 * 86400

local key = keys.schedule(args.name)
local last, full = tonumber(call('GET', key)) or math.floor(now), nil
if args.due and last < args.due and args.due <= now then
  full = not singles.send(args.send, next_blob()) or nil
  last = args.due
end
call('SET', key, string.format('%d', last), 'EX', REMEMBERED)
return {time = now, last = last, full = full}
