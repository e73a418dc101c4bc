-- concurrency="auto": the level past which the callee only gets slower.
--
-- After each change of level, the next starts form a cohort, and the mean of their log durations is compared with
-- the best that any cohort has shown. Judging starts rather than finishes keeps quick jobs from speaking for slow
-- ones, and logs with their standard error keep a heavy tail from passing for load.

-- luacheck: globals auto
-- luacheck: read globals buckets
-- luacheck: read globals NEVER max min now

local START = 4
local TOLERATED, AIM = 1.3, 1.17 -- slowdowns: above the first, the level is cut so as to reach the second
local NOISE = 0.001 -- seconds added to each duration, so that scheduling alone is no slowdown
local KEEP = 60 -- how long an idle bucket keeps its level

function auto.bound(bucket)
  return bucket.auto and math.floor(bucket.auto.level) or START
end

local function set_level(state, level)
  state.level, state.cohort = max(1, level), nil
end

-- Called before `count` more jobs take their slots.
function auto.started(bucket, count)
  bucket.auto = bucket.auto or {level = START, base = NEVER}
  local state = bucket.auto
  state.cohort = state.cohort
    or {first = now, size = 0, peak = 0, ended = 0, later = 0, overloads = 0, timed = 0, sum = 0, squares = 0}
  local cohort = state.cohort
  if cohort.size < max(20, state.level) or cohort.last == now then
    cohort.size, cohort.last = cohort.size + count, now
  end
  cohort.peak = max(cohort.peak, bucket.running + count)
end

local function raise(state, peak)
  state.before_cuts = nil
  if peak >= math.floor(state.level) then
    return state.careful and max(state.level * 1.1, state.level + 1) or state.level * 2
  end
  -- Something else held it lower (a rate, the workers' slots, too few jobs), so the rest of the level is untested.
  if peak < state.level / 2 then state.careful = nil end
  return min(state.level, max(START, peak + 1))
end

local function judge(state, cohort)
  if cohort.timed < 5 then return state.level end
  local mean = cohort.sum / cohort.timed
  local doubt = 2 * math.sqrt(max(0, cohort.squares / cohort.timed - mean ^ 2) / (cohort.timed - 1))
  state.base = min(state.base, mean + doubt)
  local slowdown = math.exp(mean - doubt - state.base)
  if slowdown <= TOLERATED then return raise(state, cohort.peak) end

  local level = min(state.level, cohort.peak)
  local before = state.before_cuts or {level = level, mean = mean}
  if level <= max(1, before.level / 3) and before.mean - mean < 0.2 then
    -- Cutting did not help, so the load is not ours, or the jobs have changed.
    state.base, state.before_cuts = mean + doubt, nil
    return before.level
  end
  state.before_cuts, state.careful = before, true
  return level * max(0.5, AIM / slowdown)
end

-- `runs` are the attempts that just ended: {claimed = time, seconds = how long it ran, overloaded = a 503}.
function auto.finished(bucket, runs, succeeded)
  buckets.remember(bucket, now + KEEP)
  local state = bucket.auto
  local cohort = state and state.cohort
  if not cohort then return end
  for _, run in ipairs(runs) do
    if run.claimed > cohort.last then
      cohort.later = cohort.later + 1
    elseif run.claimed >= cohort.first then
      local duration = math.log(max(0, run.seconds) + NOISE)
      cohort.ended, cohort.overloads = cohort.ended + 1, cohort.overloads + (run.overloaded and 1 or 0)
      -- A timeout is a sign of load, but a quick refusal is no sign of speed.
      if succeeded or duration > state.base then
        cohort.timed = cohort.timed + 1
        cohort.sum, cohort.squares = cohort.sum + duration, cohort.squares + duration ^ 2
      end
    end
  end

  if cohort.overloads >= max(2, cohort.size / 20) then -- a stray 503 is not overload
    state.careful = true
    set_level(state, min(state.level, cohort.peak) / 2)
  elseif cohort.later > 10 * cohort.size -- the rest were handed back, or lost with their worker
    or (cohort.size >= max(20, state.level) and cohort.ended >= 0.9 * cohort.size) then
    set_level(state, judge(state, cohort))
  end
end
