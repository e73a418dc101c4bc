-- Everything that is due at a time. Timers fire inside workers' exchanges, so no other process is needed.
-- Long chores are timers that do a step and set themselves again.

-- luacheck: globals timers
-- luacheck: read globals keys
-- luacheck: read globals NEVER STEP call each_call now

timers.handlers = {}
each_call(function() timers.budget = STEP end)

function timers.set(kind, id, at)
  call('ZADD', keys.timers, at, kind .. ':' .. id)
end

function timers.set_sooner(kind, id, at)
  call('ZADD', keys.timers, 'LT', at, kind .. ':' .. id)
end

function timers.clear(kind, id)
  call('ZREM', keys.timers, kind .. ':' .. id)
end

function timers.next()
  return tonumber(call('ZRANGE', keys.timers, 0, 0, 'WITHSCORES')[2]) or NEVER
end

function timers.parse(timer)
  return timer:match('^(%a+):(.*)$')
end

function timers.fire()
  for _, timer in ipairs(call('ZRANGE', keys.timers, '-inf', now, 'BYSCORE', 'LIMIT', 0, STEP / 5)) do
    if timers.budget <= 0 then break end
    -- An earlier handler may have cleared it.
    if call('ZREM', keys.timers, timer) == 1 then
      local kind, id = timers.parse(timer)
      timers.handlers[kind](id)
    end
  end
end
