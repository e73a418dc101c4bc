-- Wake-ups. Each waiting process blocks on a list of its own, which holds the topics worth another look.
-- They are hints: whoever misses one finds out at its next slow look.

-- luacheck: globals inbox
-- luacheck: read globals keys
-- luacheck: read globals args call

local TTL = 30 -- several of those looks
local LARGEST_RESULT = 4096

-- `address` is "inbox topic". A topic is UTF-8, which has no byte 255.
function inbox.send(address, result)
  local name, topic = address:match('^(%S+) (.*)$')
  call('RPUSH', keys.inbox(name), result and #result <= LARGEST_RESULT and topic .. '\255' .. result or topic)
  call('EXPIRE', keys.inbox(name), TTL)
end

-- Asks for one wake-up when `subject` changes, if the caller said where to send it.
function inbox.watch(subject, wanted)
  if args.address then
    call('HSET', keys.watch(subject), args.address, wanted or '')
    call('EXPIRE', keys.watch(subject), TTL)
  end
end

-- Wakes the watchers for whom `has(wanted)` holds, or all of them. `result` goes to each, after its `wanted`.
function inbox.notify(subject, has, result)
  local watchers = call('HGETALL', keys.watch(subject))
  for i = 1, #watchers, 2 do
    if not has or has(watchers[i + 1]) then
      call('HDEL', keys.watch(subject), watchers[i])
      inbox.send(watchers[i], result and watchers[i + 1] .. ' ' .. result)
    end
  end
end
