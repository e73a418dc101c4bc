#!lua flags=allow-oom
-- Fires one step of the timers that are due. It is for callers that have started a chore, such as a cancel, and cannot
-- count on a worker to finish it.
--
-- Takes:
--   flush   Optional. A queue whose waiting and delayed single jobs are to be dropped.
-- Gives `more`, which says whether more is due.

-- luacheck: read globals lifecycle outages timers
-- luacheck: read globals args now

outages.notice_return()
if args.flush then timers.set('flush', args.flush, now) end
timers.fire()
lifecycle.tidy()
return {more = timers.next() <= now}
