-- Learns from refusals, such as HTTP 429, how fast a service lets a bucket go. throttle.lua decides which refusals
-- count.
--
-- Every bucket keeps a tally of its recent starts. A refusal leads to a cut, which sets a learned rate a little under
-- the rate that the service was accepting. That begins an epoch: calls that were already in flight correct the estimate
-- when they are refused, but cause no second cut. The learned rate then grows with use, slowly at first, until it is
-- refused again or reaches the declared rate. Pausing alone is not enough: in simulation it had up to 78% of calls
-- refused, and this method at most 2%.
--
-- Some services refuse a few calls at any pace. Such refusals are called strays, and cutting for each would bring the
-- rate to nothing. So the bucket's `trial` watches whether cuts stop the refusals. If they do not, a share of refusals
-- is let pass with no cut.

-- luacheck: globals learning
-- luacheck: read globals buckets rate
-- luacheck: read globals NEVER max min now

-- The starts per second to assume when a refusal comes before there is anything to measure.
local FIRST_GUESS = 10
-- A cut chooses this fraction of the rate that the service accepted.
local MARGIN = 0.95
-- The fewest starts by which a rate can be measured.
local ENOUGH = 10
-- The seconds of use with no refusal, after a cut, which show that strays have stopped.
local QUIET = 20
-- Cuts are futile if a call is still refused at this fraction of the best rate that they chose.
local FALL = 0.8
-- The most refusals that then pass as strays: as a share of the starts, and in a row.
local STRAY_SHARE, STRAY_RUN = 1 / 6, 5
-- The seconds of idleness, or of use with no refusal, after which a learned rate is dropped.
learning.MEMORY = 600
-- The most seconds between two tries of a service that refuses, unless it asks for a longer wait.
learning.PROBE = 60

-- The positions in `bucket.tally`, which SCHEMA.md describes.
local COST, STARTS, SINCE, LAST, COST_BEFORE, SINCE_BEFORE = 1, 2, 3, 4, 5, 6

-- Returns the seconds that one unit of cost takes at the rate in force, or nil if there is no rate.
function learning.gap(bucket)
  local limit = buckets.numbers(bucket)
  local gap = limit.count and limit.period / limit.count
  return bucket.learned and max(gap or 0, 1 / bucket.learned.rate) or gap
end

-- Like `learning.gap`, but for the next few starts: the declared rate does not space them while a burst is left.
function learning.next_gap(bucket)
  if not rate.has_burst(bucket) then return learning.gap(bucket) end
  return bucket.learned and 1 / bucket.learned.rate
end

-- Raises the learned rate after `seconds` more of use. Each start counts for at most one second, so that neither
-- idleness nor a slow quota raises the rate without evidence.
local function grow(bucket, learned, seconds)
  local age, limit = learned.age + min(seconds, 1), buckets.numbers(bucket)
  -- Creep back up to the refused rate in 30 s, and only then look for a quota that was raised.
  local growth = learned.fast and 1.6 ^ age or 1 + (1 / MARGIN - 1) * min(age / 30, 1) + 0.001 * max(0, age - 30) ^ 2
  learned.age, learned.rate = age, learned.base * growth
  local trial = bucket.trial
  if age >= QUIET and trial and trial.spare and trial.strays == 0 then bucket.trial = nil end
  -- A rate that was learned in a burst lies above the declared one from the start, and is there to slow that burst.
  local recovered = limit.count and not learned.in_burst and learned.rate >= limit.count / limit.period
  if age > learning.MEMORY or growth > 1e6 or (recovered and age > 0) then bucket.learned = nil end
end

local function was_idle(bucket, time, cost)
  return time - max(bucket.tally[LAST], bucket.paused_until or 0) > 2 + 3 * cost * (learning.gap(bucket) or 0)
end

-- Adds permits that were just granted to the tally, given the last one's time, their whole cost and their number.
function learning.started(bucket, time, cost, count)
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
  buckets.remember(bucket, time + (learned and learning.MEMORY or 1))
end

-- Whether a job has started on the bucket within the last second.
function learning.is_busy(bucket)
  return bucket.tally ~= nil and now - bucket.tally[LAST] < 1
end

-- Drops a learned rate that has not been used for a long time. An idle bucket mostly expires by itself, but a long
-- window keeps it.
function learning.forget_if_idle(bucket)
  local learned = bucket.learned
  if not learned then return end
  local idle_since = max(bucket.last or 0, bucket.paused_until or 0)
  if now > idle_since + learning.MEMORY + (bucket.cost or 1) / learned.rate then bucket.learned = nil end
end

-- Returns the bucket's `trial` after one more cut, made at the rate `pace`. `before` is what the last cut learned. Cuts
-- for a quota stay near that quota, while cuts for strays go on to far below a rate that the service was accepting.
local function next_trial(last, pace, before)
  local trial = {cuts = 1, best = 0, strays = 0}
  -- If the supposed strays used up their share at once, there was a quota after all, and the trial starts again.
  if not last or (last.spare and last.strays < 2 * STRAY_RUN) then return trial end
  trial.cuts = last.cuts + 1
  -- A first cut that came within a second measured only a burst, so its rate is left out.
  if last.cuts > 1 or (before and before.span > 1) then trial.best = max(last.best, before and before.base or pace) end
  if last.spare or pace < FALL * trial.best then trial.spare, trial.owed = STRAY_RUN, not last.spare end
  return trial
end

-- Cuts the rate after a refusal of a job of this cost, which begins an epoch.
-- The new rate is chosen by `discount`, as the refusals of the calls still in flight come in.
function learning.cut(bucket, cost)
  local gap, before, limit = learning.next_gap(bucket), bucket.learned, buckets.numbers(bucket)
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
  local taken = (tally[COST] + tally[COST_BEFORE]) * (learning.gap(bucket) and 1 or cost)
  -- A slow quota shows only over several epochs, pauses included.
  if taken >= 2 * ENOUGH * cost or not gap then bucket.tally = nil end
  local slowest = min(cost / learning.PROBE, limit.count and limit.count / limit.period or NEVER)
  bucket.learned = {
    -- No permit that has been granted so far is later than this.
    epoch = now + rate.LOOKAHEAD,
    since = tally[SINCE_BEFORE],
    taken = taken,
    span = max(span, 1),
    most = old,
    least = max(least, slowest / MARGIN),
    -- Starts that had no rate, or had only just begun, ran into the service's burst. Its steady rate may be far higher.
    early = not before and (span < 1 or not gap) or nil,
    in_burst = rate.has_burst(bucket) or nil,
    age = 0,
  }
end

-- Takes a refused call out of the count of what the service accepted, and sets the learned rate from the rest.
function learning.discount(bucket, cost)
  local learned, tally = bucket.learned, bucket.tally
  if tally then tally[COST] = tally[COST] - cost end
  learned.taken = learned.taken - cost
  local accepted = learned.taken / learned.span
  learned.base = MARGIN * max(min(learned.most, accepted), learned.least)
  learned.rate = learned.base
  -- A slow quota is refused in most seconds anyway, and quick growth would only have it refused more.
  learned.fast = (learned.early or accepted < learned.least) and learned.base >= MARGIN * cost or nil
end

-- Counts a refusal that passes as a stray.
function learning.count_stray(bucket, cost)
  local learned, tally, trial = bucket.learned, bucket.tally, bucket.trial
  trial.spare, trial.strays = trial.spare - 1, trial.strays + 1
  if tally then tally[COST] = tally[COST] - (learning.gap(bucket) and cost or 1) end
  -- The rate that futile cuts took away is won back quickly. A later cut was for a quota, so it stands.
  if trial.owed and learned and not learned.fast then
    learned.fast, learned.base, learned.age = true, learned.rate, 0
  end
end
