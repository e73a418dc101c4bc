-- Wake-ups. Each waiting process blocks on a list of its own, which holds the topics worth another look.
-- They are hints: whoever misses one finds out at its next slow look.

local TTL = 30 -- several of those looks
local LARGEST_ENCLOSURE = 4096

-- `address` is "inbox topic". A topic is UTF-8, which has no byte 255.
function inbox.send(address, enclosed)
  local name, topic = address:match('^(%S+) (.*)$')
  call('RPUSH', keys.inbox(name), enclosed and #enclosed <= LARGEST_ENCLOSURE and topic .. '\255' .. enclosed or topic)
  call('EXPIRE', keys.inbox(name), TTL)
end

-- Asks for one wake-up when `subject` changes, if the caller said where to send it.
function inbox.watch(subject, wanted)
  if args.address then
    call('HSET', keys.watch(subject), args.address, wanted or '')
    call('EXPIRE', keys.watch(subject), TTL)
  end
end

-- Wakes the watchers for whom `has(wanted)` holds, or all of them. `enclosed` goes to each, after its `wanted`.
function inbox.notify(subject, has, enclosed)
  local watchers = call('HGETALL', keys.watch(subject))
  for i = 1, #watchers, 2 do
    if not has or has(watchers[i + 1]) then
      call('HDEL', keys.watch(subject), watchers[i])
      inbox.send(watchers[i], enclosed and watchers[i + 1] .. ' ' .. enclosed)
    end
  end
end
