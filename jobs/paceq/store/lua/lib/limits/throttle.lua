-- Decides what happens when a service refuses a job for going too fast.
--
-- The refusal is blamed on the bucket's pace, on the job itself, or on nothing. Too fast a pace pauses the bucket and
-- cuts its rate (learning.lua). The job goes back to its lane and uses up no attempt. Pauses grow while refusals go on
-- with no other answer between them. After an hour of that the bucket is spent, and for a while its jobs end without
-- being started. A job that is refused for an hour fails too.

-- luacheck: globals throttle
-- luacheck: read globals buckets groups jobs lanes learning limits rate
-- luacheck: read globals NEVER db max min now

-- The seconds of refusals after which a job, or a whole bucket, is given up on.
local PATIENCE = 3600
-- The seconds to pause when the service does not say how long.
local DEFAULT_PAUSE = 1
-- If this many other calls are answered between two refusals of one job, the job is to blame and not the pace.
local OTHERS = 3

-- Notes that the service took a call, whether the job then succeeded or failed.
function throttle.answered(bucket)
  if bucket.answers then bucket.refused_since, bucket.answers = nil, min(bucket.answers + 1, OTHERS) end
end

-- Drops all that refusals have taught, when an operator resets the limit.
function throttle.forget(bucket)
  bucket.learned, bucket.paused_until, bucket.refused_since, bucket.spent_until = nil, nil, nil, nil
  bucket.trial = nil
end

local function pause(bucket, seconds)
  -- The pause lasts beyond the epoch, so that a permit's time tells which side of the cut it is from.
  bucket.paused_until = max(bucket.paused_until or 0, now + max(seconds, 2 * rate.LOOKAHEAD))
  buckets.remember(bucket, bucket.paused_until + learning.MEMORY)
end

-- Returns how many seconds to wait, given when the refusals began.
local function backoff(since)
  return min((now - since) / 4, learning.PROBE)
end

-- Returns the cause of the refusal of a call whose permit was for `time`:
--   late    The call began before the last cut, so it says nothing new.
--   stray   Cuts have not stopped such refusals, and they are few.
--   job     This job was refused again while others were answered.
--   pace    The bucket is going too fast.
local function blame(bucket, time, is_repeat)
  if bucket.learned and time <= bucket.learned.epoch then return 'late' end
  local trial = bucket.trial
  if trial and (trial.spare or 0) >= 1 and not bucket.refused_since then return 'stray' end
  return is_repeat and (bucket.answers or 0) >= OTHERS and 'job' or 'pace'
end

-- Handles a stray refusal. `asked` is the wait that the service asked for, in seconds, if it gave one.
local function let_pass(bucket, cost, asked)
  learning.count_stray(bucket, cost)
  -- One second is the least that Retry-After can say, so only a longer wait pauses the bucket.
  if (asked or 0) > DEFAULT_PAUSE then return pause(bucket, asked) end
  -- This pauses nothing, but it records that refusals are still going on.
  bucket.paused_until = max(bucket.paused_until, now)
  buckets.remember(bucket, now + learning.MEMORY)
end

-- Pauses the bucket for the seconds that were `asked`, or else for `otherwise`. If the refusals would then have lasted
-- too long, it marks the bucket as spent.
local function hold_back(bucket, asked, otherwise)
  bucket.answers, bucket.refused_since = 0, bucket.refused_since or now
  if now + (asked or 0) - bucket.refused_since > PATIENCE then
    bucket.spent_until, bucket.paused_until = now + learning.PROBE, now + learning.PROBE
    buckets.remember(bucket, now + learning.PROBE + learning.MEMORY)
    buckets.wake(bucket)
  else
    pause(bucket, max(asked or otherwise, backoff(bucket.refused_since)))
  end
end

-- Applies a refusal to one bucket. Returns how many seconds the job itself must wait, beyond any pause.
local function react(bucket, report, cost, is_repeat)
  local time, asked = report.permit and report.permit.time or now, report.retry_after
  local cause = blame(bucket, time, is_repeat)
  if cause == 'stray' and (asked or 0) <= PATIENCE then
    let_pass(bucket, cost, asked)
    return min(asked or DEFAULT_PAUSE, DEFAULT_PAUSE)
  end
  if cause == 'pace' then learning.cut(bucket, cost) end
  if cause == 'pace' or (cause == 'late' and time >= bucket.learned.since - rate.LOOKAHEAD) then
    learning.discount(bucket, cost)
  end
  hold_back(bucket, asked, cause == 'pace' and DEFAULT_PAUSE or 0)
  return 0
end

-- Returns the positions of the buckets that a refusal concerns: the limit that the job named, or else its keyed limits,
-- or else all its limits.
local function scope(drawn, group, name)
  local named, keyed, all = {}, {}, {}
  for i, bucket in ipairs(drawn) do
    -- The limit that is named after the job comes last. It stands for a service only if it has numbers, or if the job
    -- has no other limit.
    if i == 1 or bucket.limit ~= group.actor or not limits.is_unbounded(group.limits[i]) then all[#all + 1] = i end
    if bucket.key then keyed[#keyed + 1] = i end
    if bucket.limit == name then named[#named + 1] = i end
  end
  return named[1] and named or keyed[1] and keyed or all
end

-- Applies a report of a refusal to the job's buckets and to its `entry`. Returns how many seconds the job is to be
-- delayed, or nil if it is to fail.
function throttle.refused(drawn, entry, report)
  local wait, own_wait, began = 0, 0, now
  for _, i in ipairs(scope(drawn, groups.of(db.lanes:get(report.lane)), report.limit)) do
    local bucket, cost = drawn[i], (entry.costs[i] or 0) > 0 and entry.costs[i] or 1
    -- After a long time with no refusal the count starts again, since time in which nobody called was not spent being
    -- refused.
    if now > (bucket.paused_until or -NEVER) + learning.MEMORY + 2 * cost * (learning.gap(bucket) or 0) then
      bucket.troubled_since, bucket.refused_since, bucket.trial = now, nil, nil
    end
    own_wait = max(own_wait, react(bucket, report, cost, entry.refused >= bucket.troubled_since))
    began = min(began, bucket.troubled_since)
    local others = min((OTHERS + 1) * cost * (learning.next_gap(bucket) or 0), learning.PROBE)
    wait = max(wait, bucket.paused_until - now + others)
  end
  if entry.refused < began then entry.refused = now end
  if now + (report.retry_after or 0) - entry.refused > PATIENCE then return nil end
  -- A job that is refused again lets others go first, in case the service objects to it alone.
  return max(own_wait, entry.refused < now and wait + backoff(entry.refused) or 0)
end

function throttle.is_spent(bucket)
  return bucket.spent_until and bucket.spent_until > now
end

-- Ends some of a lane's jobs without starting them, because the bucket is spent. Returns how many.
function throttle.give_up(lane, bucket)
  local list = lanes.pop(lane, 100)
  -- Failures in a row would stop the whole batch, so the items of one spent key are cancelled instead.
  jobs.abort(lane, list, lane.batch and bucket.key and 'cancelled' or 'failed', 'Throttled', string.format(
    "not started: the service behind limit '%s' has refused every call for an hour, or asked for a longer wait",
    bucket.limit))
  return #list
end
