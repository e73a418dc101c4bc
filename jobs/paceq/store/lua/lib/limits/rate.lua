-- A strict rate: at most `count` of cost in any window of `period`, evenly spaced.
--
-- A job starts between its permit's time and that time plus an allowance, or not at all. The window (window.lua)
-- records the end of that span, so a cost leaves it only when it has surely left every real window.
--
-- The window alone keeps the promise. Spacing only smooths the starts: each adds its cost to a debt, which drains at
-- the limit's rate, and the next may go once the debt is under the burst. A rate that was learned from refusals
-- (throttle.lua) spaces starts on top of that, with no burst, and leaves the debt alone.
--
-- On a bucket:
--   last, cost  the time and the cost of the latest permit
--   debt        the debt at that time
--   credit      cost that was refunded, which later starts may spend without adding to the debt
--   terms       the limit's count, period, burst and longest period when the bucket was last used

-- luacheck: globals rate
-- luacheck: read globals buckets learning window
-- luacheck: read globals NEVER max min now

-- Permits are granted this far ahead, so that a worker is never late for one through a round trip.
rate.LOOKAHEAD = 0.05

-- When to look again at a permit that is due at `time`: half the look-ahead early, to take several at once.
function rate.look_at(time)
  return time - rate.LOOKAHEAD / 2
end

-- How many starts may share one time. No worker keeps a spacing of under half a millisecond anyway.
function rate.together(bucket)
  local gap, count = learning.gap(bucket), buckets.numbers(bucket).count
  return gap and max(1, math.floor(min(0.0005 / gap, (count or NEVER) / 100))) or 1
end

function rate.applies(bucket)
  return learning.gap(bucket) or (bucket.paused_until or 0) > now
end

-- Drops what earlier starts owe to the spacing, beyond the wait for one more.
function rate.forgive(bucket)
  if not bucket.last then return end
  bucket.last = min(bucket.last, now + rate.LOOKAHEAD)
  bucket.debt = min(bucket.debt, buckets.numbers(bucket).burst or 1, bucket.used or 0)
  bucket.credit, bucket.next_permit = nil, nil
end

-- Brings the bucket up to the present, and to the limit's present numbers. Call it before the functions below.
function rate.advance(bucket)
  learning.forget_if_idle(bucket)
  local limit, terms = buckets.numbers(bucket), bucket.terms or {}
  if not limit.count then return end
  local burst = limit.burst or 1
  local changed = terms[1] ~= limit.count or terms[2] ~= limit.period or terms[3] ~= burst or terms[4] ~= limit.longest
  window.advance(bucket, limit, changed)
  if changed then
    -- A rate that was learned lies below the one that was in force then, and says nothing against a faster one.
    if terms[1] and limit.count / limit.period > terms[1] / terms[2] then bucket.learned = nil end
    bucket.terms = {limit.count, limit.period, burst, limit.longest}
    -- A debt that was run up under other numbers could take hours to drain under these.
    rate.forgive(bucket)
  end
end

local function debt_at(bucket, time)
  local limit = buckets.numbers(bucket)
  if not limit.count or not bucket.last then return 0 end
  return max(0, bucket.debt - (time - bucket.last) * limit.count / limit.period)
end

-- When the next start may follow one at `last`, which had this cost and left this debt.
local function spacing_opens(bucket, last, cost, debt)
  if not last then return now end
  local limit = buckets.numbers(bucket)
  local declared = limit.count and max(0, debt - (limit.burst or 1) + 1) * limit.period / limit.count
  local learned = bucket.learned and (cost or 1) / bucket.learned.rate
  if not (declared or learned) then return now end
  return last + max(declared or 0, learned or 0)
end

-- Whether some of the limit's burst is left, so that its rate is not what spaces the starts.
function rate.has_burst(bucket)
  local burst = buckets.numbers(bucket).burst or 1
  return burst > 1 and debt_at(bucket, now) + (bucket.cost or 1) < burst - 1
end

-- The first time at which this cost may start; NEVER if it is more than the whole budget.
function rate.earliest(bucket, cost)
  local spaced = spacing_opens(bucket, bucket.last, bucket.cost, bucket.debt)
  return max(now, bucket.paused_until or 0, spaced, window.opens(bucket, cost))
end

-- Whether a start at `time` would put off the job for which the bucket keeps its next permit.
function rate.would_delay(bucket, reserved, time, cost)
  if spacing_opens(bucket, time, cost, debt_at(bucket, time) + cost) > reserved.time then return true end
  local period = buckets.numbers(bucket).period
  return period and time + period > reserved.time and window.opens(bucket, cost + reserved.cost) > reserved.time
end

function rate.spend(bucket, time, allowance, cost)
  local credit = min(bucket.credit or 0, cost)
  bucket.credit = bucket.credit and bucket.credit - credit
  bucket.last, bucket.cost, bucket.debt = time, cost, debt_at(bucket, time) + cost - credit
  if buckets.numbers(bucket).count then window.add(bucket, time + allowance, cost) end
end

-- Replaces an estimate by the true cost. What a refund cannot take off the debt becomes credit for later jobs.
function rate.settle(bucket, permit, change)
  local limit = buckets.numbers(bucket)
  if not limit.count then return end
  rate.advance(bucket)
  window.correct(bucket, permit.time + permit.allowance, change)
  if not bucket.last then bucket.last, bucket.debt = now, 0 end
  local time = max(now, bucket.last)
  -- However large an overrun is, it leaves the window after one period, and so it is owed for no longer than that.
  local debt = min(debt_at(bucket, time) + change, limit.count + (limit.burst or 1) - 1)
  bucket.debt = max(0, debt) + (time - bucket.last) * limit.count / limit.period
  if debt < 0 then bucket.credit = min((bucket.credit or 0) - debt, limit.count / 4) end
  buckets.remember(bucket, spacing_opens(bucket, bucket.last, bucket.cost, bucket.debt))
  if change < 0 then buckets.wake(bucket) end
end

-- Takes back a permit that was never used. Spacing is undone only if no later permit was spaced from it.
function rate.refund(bucket, permit, cost)
  rate.advance(bucket)
  if buckets.numbers(bucket).count then window.correct(bucket, permit.time + permit.allowance, -cost) end
  if bucket.last and math.abs(bucket.last - permit.time) < 1e-6 then
    bucket.cost, bucket.debt = max(0, (bucket.cost or cost) - cost), max(0, bucket.debt - cost)
  end
end
