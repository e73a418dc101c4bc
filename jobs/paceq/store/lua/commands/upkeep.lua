#!lua flags=allow-oom
-- One step of what is due, for callers that started a chore and cannot count on a worker to finish it.
--
-- Takes: flush (a queue whose waiting single jobs are to be dropped).
-- Gives: whether more is due.

-- luacheck: read globals lifecycle outages timers
-- luacheck: read globals args now

outages.notice_return()
if args.flush then timers.set('flush', args.flush, now) end
timers.fire()
lifecycle.tidy()
return {more = timers.next() <= now}
