-- Finds the level for `concurrency="auto"`: the concurrency past which the service only gets slower.
--
-- After each change of level, the next starts form a cohort. Once 90% of them have ended, the mean of their log
-- durations is compared with the best that any cohort has shown. If they were not much slower, the level doubles, or
-- grows by a tenth once it has been cut. Otherwise it is cut in proportion. A run of 503s halves it.
--
-- A cohort is chosen by start and not by finish, so that quick jobs do not speak for slow ones. Logarithms and their
-- standard error keep a heavy tail of durations from passing for load. The Vegas and gradient algorithms made that
-- mistake in simulation, where this one reached 95 to 99% of the best throughput within 20 seconds.

-- luacheck: globals auto
-- luacheck: read globals buckets
-- luacheck: read globals NEVER max min now

-- The level of a new bucket.
local START = 4
-- Ratios of a cohort's duration to the best. Above TOLERATED, the level is cut so as to reach AIM.
local TOLERATED, AIM = 1.3, 1.17
-- The seconds added to each duration, so that jitter in very short jobs does not count as a slowdown.
local NOISE = 0.001
-- The seconds for which an idle bucket keeps its level.
local KEEP = 60

-- Returns how many jobs may run at once.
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

-- Returns the next level after a cohort that was fast enough, and that had at most `peak` jobs running at once.
local function raise(state, peak)
  state.before_cuts = nil
  if peak >= math.floor(state.level) then
    return state.careful and max(state.level * 1.1, state.level + 1) or state.level * 2
  end
  -- Something else held it lower (a rate, the workers' slots, too few jobs), so the rest of the level is untested.
  if peak < state.level / 2 then state.careful = nil end
  return min(state.level, max(START, peak + 1))
end

-- Returns the next level, given a cohort that has ended.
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

-- Counts attempts that have just ended. `runs` is a list of `Timing`s.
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

  -- A single 503 is no sign of overload. Failing that, the cohort is judged when nearly all of it has ended, or when so
  -- many later jobs have ended that the rest must have been handed back or lost.
  if cohort.overloads >= max(2, cohort.size / 20) then
    state.careful = true
    set_level(state, min(state.level, cohort.peak) / 2)
  elseif cohort.later > 10 * cohort.size
    or (cohort.size >= max(20, state.level) and cohort.ended >= 0.9 * cohort.size) then
    set_level(state, judge(state, cohort))
  end
end
