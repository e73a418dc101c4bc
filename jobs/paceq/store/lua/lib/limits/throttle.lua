-- Refusals: when a service says that a bucket goes too fast, pause it, learn a rate that the service takes, and
-- feel for more. A service that only refuses is given up on. One that refuses a few calls at any pace is let be.
--
-- On a bucket:
--   tally          its recent starts, in two spans: {cost, starts, since, last start, cost before, since before}
--   learned        the last cut: the rate `base` that it chose, the `age` by which that has grown to `rate`, and more
--   trial          of whether cuts stop the refusals: how many `cuts` there were, and the `best` rate that they chose.
--                  Once they prove futile: the `strays` since the last cut, how many more are `spare`, and
--                  whether the rate that they took is `owed`
--   paused_until   nothing starts before this
--   troubled_since when refusals began, after a long time with none
--   refused_since  when a run of refusals began that no other answer has broken
--   answers        how many there have been since the last refusal, up to OTHERS
--   spent_until    until then, its jobs end without being started

-- luacheck: globals throttle
-- luacheck: read globals buckets jobs lanes learning limits rate
-- luacheck: read globals NEVER db max min now

local PATIENCE = 3600 -- a job, or a whole bucket, that is refused for this long fails
local DEFAULT_PAUSE = 1
local OTHERS = 3 -- answers between two refusals of one job that clear the pace of blame

-- The service took a call, whatever it then made of it.
function throttle.answered(bucket)
  if bucket.answers then bucket.refused_since, bucket.answers = nil, min(bucket.answers + 1, OTHERS) end
end

function throttle.forget(bucket)
  bucket.learned, bucket.paused_until, bucket.refused_since, bucket.spent_until = nil, nil, nil, nil
  bucket.trial = nil
end

local function pause(bucket, seconds)
  -- Past the epoch, so that a permit's time tells which side of the cut it is from.
  bucket.paused_until = max(bucket.paused_until or 0, now + max(seconds, 2 * rate.LOOKAHEAD))
  buckets.remember(bucket, bucket.paused_until + learning.MEMORY)
end

local function backoff(since)
  return min((now - since) / 4, learning.PROBE)
end

-- What a refusal says about the pace:
--   job     nothing: this job was refused again while others were answered
--   late    nothing new: the call began before the last cut
--   stray   nothing: cuts have not stopped such refusals, and they are few
--   pace    that it is too fast
local function blame(bucket, time, is_repeat)
  if bucket.learned and time <= bucket.learned.epoch then return 'late' end
  local trial = bucket.trial
  if trial and (trial.spare or 0) >= 1 and not bucket.refused_since then return 'stray' end
  return is_repeat and (bucket.answers or 0) >= OTHERS and 'job' or 'pace'
end

local function let_pass(bucket, cost, asked)
  learning.count_stray(bucket, cost)
  -- A second is the least that Retry-After can say, and so is no sign of more than a stray.
  if (asked or 0) > DEFAULT_PAUSE then return pause(bucket, asked) end
  bucket.paused_until = max(bucket.paused_until, now) -- no pause, but the trouble goes on
  buckets.remember(bucket, now + learning.MEMORY)
end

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

-- Returns how long the job itself must wait, beyond any pause.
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

-- The limit that the job named, else its keys, else all its limits. Returns their positions.
local function scope(drawn, group, name)
  local named, keyed, all = {}, {}, {}
  for i, bucket in ipairs(drawn) do
    -- A job's own name comes last, and stands for a service only if the job has no other limit or gives it numbers.
    if i == 1 or bucket.limit ~= group.actor or not limits.is_unbounded(group.limits[i]) then all[#all + 1] = i end
    if bucket.key then keyed[#keyed + 1] = i end
    if bucket.limit == name then named[#named + 1] = i end
  end
  return named[1] and named or keyed[1] and keyed or all
end

-- Returns how long the job is to stay out of its lane, or nil if it is not worth another try.
function throttle.refused(drawn, entry, report)
  local wait, own_wait, began = 0, 0, now
  for _, i in ipairs(scope(drawn, db.groups:get(db.lanes:get(report.lane).gate), report.limit)) do
    local bucket, cost = drawn[i], (entry.costs[i] or 0) > 0 and entry.costs[i] or 1
    -- Time in which nobody asked is not time spent being refused.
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
  -- One that is refused again lets others go first, in case the service objects to it alone.
  return max(own_wait, entry.refused < now and wait + backoff(entry.refused) or 0)
end

function throttle.is_spent(bucket)
  return bucket.spent_until and bucket.spent_until > now
end

-- Ends some of a lane's jobs unstarted, for a bucket that is spent. Returns how many.
function throttle.give_up(lane, bucket)
  local list = lanes.pop(lane, 100)
  -- Failures in a row stop a batch, which one key's quota must not do to the other keys.
  jobs.abort(lane, list, lane.batch and bucket.key and 'cancelled' or 'failed', 'Throttled', string.format(
    "not started: the service behind limit '%s' has refused every call for an hour, or asked for a longer wait",
    bucket.limit))
  return #list
end
