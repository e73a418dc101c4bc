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

local PATIENCE = 3600 -- a job, or a whole bucket, that is refused for this long fails
local MEMORY = 600 -- seconds of idleness, or of use with no refusal, after which a learned rate is dropped
local PROBE = 60 -- unless the service asks for longer, it is tried this often at least
local DEFAULT_PAUSE = 1
local FIRST_GUESS = 10 -- starts a second, when a refusal comes before there is anything to measure
local MARGIN = 0.95
local OTHERS = 3 -- answers between two refusals of one job that clear the pace of blame
local ENOUGH = 10 -- starts, to measure a rate by
local QUIET = 20 -- seconds of use with no refusal after a cut, that show strays to have stopped
local FALL = 0.8 -- cuts are futile if a call is still refused at this part of the best rate that they chose
local STRAY_SHARE, STRAY_RUN = 1 / 6, 5 -- the most refusals that then pass as strays: of the starts, and together

local COST, STARTS, SINCE, LAST, COST_BEFORE, SINCE_BEFORE = 1, 2, 3, 4, 5, 6

-- The seconds that one unit of cost takes at the rate in force, or nil with no rate.
function throttle.gap(bucket)
  local limit = buckets.numbers(bucket)
  local gap = limit.count and limit.period / limit.count
  return bucket.learned and max(gap or 0, 1 / bucket.learned.rate) or gap
end

-- Like `throttle.gap`, but for the next few starts: the declared rate does not space them while a burst is left.
local function next_gap(bucket)
  if not rate.has_burst(bucket) then return throttle.gap(bucket) end
  return bucket.learned and 1 / bucket.learned.rate
end

-- `age` counts seconds of use, and at most one a start: neither idling nor a slow quota outruns the evidence.
local function grow(bucket, learned, seconds)
  local age, limit = learned.age + min(seconds, 1), buckets.numbers(bucket)
  -- Creep back up to the refused rate in 30 s, and only then look for a quota that was raised.
  local growth = learned.fast and 1.6 ^ age or 1 + (1 / MARGIN - 1) * min(age / 30, 1) + 0.001 * max(0, age - 30) ^ 2
  learned.age, learned.rate = age, learned.base * growth
  local trial = bucket.trial
  if age >= QUIET and trial and trial.spare and trial.strays == 0 then bucket.trial = nil end
  -- A rate that was learned in a burst lies above the declared one from the start, and is there to slow that burst.
  local recovered = limit.count and not learned.in_burst and learned.rate >= limit.count / limit.period
  if age > MEMORY or growth > 1e6 or (recovered and age > 0) then bucket.learned = nil end
end

local function was_idle(bucket, time, cost)
  return time - max(bucket.tally[LAST], bucket.paused_until or 0) > 2 + 3 * cost * (throttle.gap(bucket) or 0)
end

-- Called once for each run of permits granted, with the last one's time, their whole cost and their number.
function throttle.started(bucket, time, cost, count)
  local tally, learned, trial = bucket.tally, bucket.learned, bucket.trial
  local silence = tally and max(0, time - tally[LAST]) or 0
  if not tally or (silence > 2 and was_idle(bucket, time, cost)) then
    tally = {0, 0, time, time, 0, time}
  elseif tally[STARTS] >= ENOUGH and time - tally[SINCE] >= 1 then
    tally = {0, 0, time, time, tally[COST], tally[SINCE]}
  end
  tally[COST], tally[STARTS], tally[LAST] = tally[COST] + cost, tally[STARTS] + count, time
  bucket.tally = tally
  if trial and trial.spare then
    -- Calls that run together are reported together, and so are their strays.
    trial.spare = min(trial.spare + count * STRAY_SHARE, STRAY_RUN + (bucket.running + count) * STRAY_SHARE)
  end
  if learned then grow(bucket, learned, silence) end
  buckets.remember(bucket, time + (learned and MEMORY or 1))
end

-- The service took a call, whatever it then made of it.
function throttle.answered(bucket)
  if bucket.answers then bucket.refused_since, bucket.answers = nil, min(bucket.answers + 1, OTHERS) end
end

function throttle.forget(bucket)
  bucket.learned, bucket.paused_until, bucket.refused_since, bucket.spent_until = nil, nil, nil, nil
  bucket.trial = nil
end

-- An idle bucket mostly expires with what it has learned, but a long window keeps it.
function throttle.forget_if_idle(bucket)
  local learned = bucket.learned
  if learned and now > max(bucket.last or 0, bucket.paused_until or 0) + MEMORY + (bucket.cost or 1) / learned.rate then
    bucket.learned = nil
  end
end

-- Cuts for a quota settle near it. Cuts for strays go on, far below a rate that the service was taking.
local function next_trial(last, pace, before)
  local trial = {cuts = 1, best = 0, strays = 0}
  -- Strays that used up their allowance at once were a quota after all.
  if not last or (last.spare and last.strays < 2 * STRAY_RUN) then return trial end
  trial.cuts = last.cuts + 1
  -- A first cut within a second measured only a burst.
  if last.cuts > 1 or (before and before.span > 1) then trial.best = max(last.best, before and before.base or pace) end
  if last.spare or pace < FALL * trial.best then trial.spare, trial.owed = STRAY_RUN, not last.spare end
  return trial
end

-- Begins an epoch. Its rate is chosen by `discount`, as the refusals of the calls still in flight come in.
local function cut(bucket, cost)
  local gap, before, limit = next_gap(bucket), bucket.learned, buckets.numbers(bucket)
  local tally = bucket.tally or {0, 0, now, now, 0, now}
  local old, span = gap and 1 / gap or NEVER, max(now, tally[LAST]) - tally[SINCE_BEFORE]
  -- Only a rate that was learned bounds the cut: a declared one may be far from the quota.
  local least = min(old / 2, before and before.base / 2 or FIRST_GUESS * cost)
  if bucket.refused_since then
    -- With no answer since the last cut, going slower teaches nothing: the pause grows instead.
    least = max(least, min(old, cost) / MARGIN)
  else
    bucket.trial = next_trial(bucket.trial, old, before)
  end
  -- With no rate in force, costs were not read, and the tally is of starts.
  local taken = (tally[COST] + tally[COST_BEFORE]) * (throttle.gap(bucket) and 1 or cost)
  -- A slow quota shows only over several epochs, pauses included.
  if taken >= 2 * ENOUGH * cost or not gap then bucket.tally = nil end
  bucket.learned = {
    epoch = now + rate.LOOKAHEAD, -- no permit granted so far is later
    since = tally[SINCE_BEFORE],
    taken = taken,
    span = max(span, 1),
    most = old,
    least = max(least, min(cost / PROBE, limit.count and limit.count / limit.period or NEVER) / MARGIN),
    -- Starts that were unpaced, or had only begun, met the service's burst: its steady rate may be far higher.
    early = not before and (span < 1 or not gap) or nil,
    in_burst = rate.has_burst(bucket) or nil,
    age = 0,
  }
end

local function discount(bucket, cost)
  local learned, tally = bucket.learned, bucket.tally
  if tally then tally[COST] = tally[COST] - cost end
  learned.taken = learned.taken - cost
  local accepted = learned.taken / learned.span
  learned.base = MARGIN * max(min(learned.most, accepted), learned.least)
  learned.rate = learned.base
  -- A slow quota is refused in most seconds anyway, and quick growth would only have it refused more.
  learned.fast = (learned.early or accepted < learned.least) and learned.base >= MARGIN * cost or nil
end

local function pause(bucket, seconds)
  -- Past the epoch, so that a permit's time tells which side of the cut it is from.
  bucket.paused_until = max(bucket.paused_until or 0, now + max(seconds, 2 * rate.LOOKAHEAD))
  buckets.remember(bucket, bucket.paused_until + MEMORY)
end

local function backoff(since)
  return min((now - since) / 4, PROBE)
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
  local learned, tally, trial = bucket.learned, bucket.tally, bucket.trial
  trial.spare, trial.strays = trial.spare - 1, trial.strays + 1
  if tally then tally[COST] = tally[COST] - (throttle.gap(bucket) and cost or 1) end
  -- Win back what the futile cuts took. A later cut was for a quota, and stands.
  if trial.owed and learned and not learned.fast then
    learned.fast, learned.base, learned.age = true, learned.rate, 0
  end
  -- A second is the least that Retry-After can say, and so is no sign of more than a stray.
  if (asked or 0) > DEFAULT_PAUSE then return pause(bucket, asked) end
  bucket.paused_until = max(bucket.paused_until, now) -- no pause, but the trouble goes on
  buckets.remember(bucket, now + MEMORY)
end

local function hold_back(bucket, asked, otherwise)
  bucket.answers, bucket.refused_since = 0, bucket.refused_since or now
  if now + (asked or 0) - bucket.refused_since > PATIENCE then
    bucket.spent_until, bucket.paused_until = now + PROBE, now + PROBE
    buckets.remember(bucket, now + PROBE + MEMORY)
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
  if cause == 'pace' then cut(bucket, cost) end
  if cause == 'pace' or (cause == 'late' and time >= bucket.learned.since - rate.LOOKAHEAD) then
    discount(bucket, cost)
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
    if now > (bucket.paused_until or -NEVER) + MEMORY + 2 * cost * (throttle.gap(bucket) or 0) then
      bucket.troubled_since, bucket.refused_since, bucket.trial = now, nil, nil
    end
    own_wait = max(own_wait, react(bucket, report, cost, entry.refused >= bucket.troubled_since))
    began = min(began, bucket.troubled_since)
    wait = max(wait, bucket.paused_until - now + min((OTHERS + 1) * cost * (next_gap(bucket) or 0), PROBE))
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
