-- Every key, with what removes it. All share the namespace's hash tag, so they live on one shard.

-- luacheck: globals keys
-- luacheck: read globals each_call prefix

local function family(name)
  return function(id) return prefix .. name .. ':' .. id end
end

local function name_keys()
  return {
    meta = prefix .. 'meta', -- record: format version, paused queues, when a worker last called. Stays.
    timers = prefix .. 'timers', -- zset: "kind:id" by when it is due. A member goes when it fires.

    groups = prefix .. 'gates', -- records. One goes with its last job.
    lanes = prefix .. 'lanes', -- records. Likewise.
    ready = prefix .. 'ready', -- zset: "turn + group" by priority, while the group has a lane in turn.
    turns = family('turns'), -- zset a group: its lanes that are neither empty nor parked, next first.
    parked = family('parked'), -- zset a bucket and group: lanes that wait for that key, until woken or empty.
    waiting = family('waiting'), -- a lane's jobs, until claimed: a list of entries for a batch, else a zset of ids.
    later = family('later'), -- zset a lane: delayed entries (for a batch) or ids, until due.
    owned = family('owned'), -- set a batch or queue: its lanes, for sweeps. A member goes with its lane.

    limits = prefix .. 'limits', -- records by name. One goes with its last declaration and override.
    overrides = family('overrides'), -- hash a limit: an operator's numbers by key, until reset.
    bucket = family('bucket'), -- record a limit and key. Has a TTL while nothing runs or waits on it.

    jobs = prefix .. 'jobs', -- hash: an unfinished single job's lane, until it ends.
    entries = prefix .. 'entries', -- hash: a single job's entry, until it is claimed.
    notes = prefix .. 'notes', -- records: a single job's progress, unique key and cancellation, until it ends.
    unique = prefix .. 'unique', -- hash: job id by unique key, until that job ends.
    actors = prefix .. 'actors', -- records: how many single jobs of an actor are unfinished, while any is.
    done = family('done'), -- a single job's outcome. TTL.
    failures = prefix .. 'failures', -- zset: failed single jobs by when. A timer removes each as its outcome expires.

    schedule = family('schedule'), -- up to when a cron schedule has fired. TTL, renewed by the workers that have it.
    importing = prefix .. 'importing', -- set: messages taken from Dramatiq, until they are deleted there. TTL.

    batches = prefix .. 'batches', -- records. One goes when deleted, or by its timer.
    listed = family('listed'), -- zsets of batches: unfinished, ended and failing. A member goes with its batch.
    names = prefix .. 'names', -- hash: a batch's record by its public id. Goes with the batch.
    headers = prefix .. 'headers', -- hash: what a batch's items have in common. Goes with the batch.
    outcomes = family('outcomes'), -- hash a batch: outcomes by index. Goes with the batch, and has a TTL once it ends.
    failed = family('failed'), -- zset a batch: indexes that did not succeed. Likewise.
    first_error = family('first_error'), -- the first error that an item of a batch raised. Goes with the batch. TTL.
    gone = family('gone'), -- marks a batch that expired or was deleted. TTL.

    leases = prefix .. 'leases', -- records. One goes when released, or by its timer, and the next five keys with it.
    workers = prefix .. 'workers', -- records: who holds a lease, and what it declared.
    idle = prefix .. 'idle', -- zset: leases with free slots, by how many jobs they run.
    serves = family('serves'), -- set a lease: its queues and actors.
    held = family('held'), -- hash a lease: entries by "lane id".
    reply = family('reply'), -- a lease's last reply, in case it was lost on the way.

    waits = prefix .. 'waits', -- hash: by lease, its jobs that wait for other jobs, while there are any. TTL.

    measures = family('measures'), -- hash a job or limit: a day's history, at a fixed size. TTL.
    measured = family('measured'), -- zset a pool: its series, by when each was last written. TTL.
    aborted = prefix .. 'aborted', -- hash: counts of jobs that the store failed, until a worker measures them. TTL.
    vitals = family('vitals'), -- a lease's memory, CPU and event-loop lag. TTL.

    inbox = family('inbox'), -- list a process: wake-ups. TTL.
    watch = family('watch'), -- hash a job, batch or backlog: who to wake. TTL.
  }
end

local named_for
each_call(function()
  if named_for ~= prefix then keys, named_for = name_keys(), prefix end
end)
