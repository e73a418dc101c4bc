-- Wakes processes that wait for something in the store.
--
-- Each waiting process blocks on a list of its own, its inbox, and gives scripts an address of the form "inbox topic".
-- A wake-up pushes the topic to the list, which tells the process what to look at again. Wake-ups are only hints: a
-- process also looks every few seconds, so one that is lost with a connection costs only time.

-- luacheck: globals inbox
-- luacheck: read globals keys
-- luacheck: read globals args call

-- The seconds for which inboxes and watches are kept. That spans several of a process's regular looks.
local TTL = 30
-- The most bytes of an outcome that travel inside its wake-up. That saves the waiter a call, and makes the round trip
-- of a job about 10% shorter.
local LARGEST_RESULT = 4096

-- Wakes `address`. The byte 255 separates the topic from any `result`, since UTF-8 never contains it.
function inbox.send(address, result)
  local name, topic = address:match('^(%S+) (.*)$')
  call('RPUSH', keys.inbox(name), result and #result <= LARGEST_RESULT and topic .. '\255' .. result or topic)
  call('EXPIRE', keys.inbox(name), TTL)
end

-- Asks for one wake-up when `subject` changes, if the caller gave an address. `wanted` is kept for `notify`.
function inbox.watch(subject, wanted)
  if args.address then
    call('HSET', keys.watch(subject), args.address, wanted or '')
    call('EXPIRE', keys.watch(subject), TTL)
  end
end

-- Wakes the watchers of `subject` for whom `has(wanted)` is true, or all of them if there is no `has`. Each is also
-- sent any `result`, after its own `wanted`.
function inbox.notify(subject, has, result)
  local watchers = call('HGETALL', keys.watch(subject))
  for i = 1, #watchers, 2 do
    if not has or has(watchers[i + 1]) then
      call('HDEL', keys.watch(subject), watchers[i])
      inbox.send(watchers[i], result and watchers[i + 1] .. ' ' .. result)
    end
  end
end
