-- The start of the library: a call's inputs and clock, and the modules that the other files here fill in.
--
-- Its one key is the namespace's prefix. Its first word is the named arguments, as MessagePack; the rest are blobs.
-- Blobs carry users' bytes, which Lua moves about but never decodes. Times are seconds.

local NEVER = math.huge

local call = redis.call
local min, max, ceil = math.min, math.max, math.ceil
local prefix, words, args, now

-- The library outlives a call. Whatever a module keeps for the length of one, it must set here.
local resets = {}
local function each_call(reset)
  resets[#resets + 1] = reset
end

local function begin(call_keys, call_words)
  prefix, words, args = call_keys[1], call_words, cmsgpack.unpack(call_words[1])
  now = args.now -- only tests pass one
  if not now then
    local time = call('TIME')
    now = time[1] + time[2] / 1e6
  end
  for i = 1, #resets do resets[i]() end
end

local auto, batches, buckets, claim, entries, finish, groups, inbox = {}, {}, {}, {}, {}, {}, {}, {}
local jobs, lanes, leases, limits, rate, singles, throttle, timers = {}, {}, {}, {}, {}, {}, {}, {}
local holders, memory, requests, trials, twins, window = {}, {}, {}, {}, {}, {}

local blobs_read, attached
each_call(function() blobs_read, attached = 1, {} end)

local function next_blob()
  blobs_read = blobs_read + 1
  return words[blobs_read]
end

-- MessagePack values that go back beside the reply, untouched.
local function attach(packed)
  attached[#attached + 1] = packed
end

local function milliseconds(seconds)
  return string.format('%d', min(max(1, ceil(seconds * 1000)), 2 ^ 50)) -- Redis refuses a time that overflows
end

-- HSET. Redis keeps a small hash as a list, which it searches for each field; one long value makes it a real table.
local LONG = string.rep('-', 65)
local function set_fields(key, fields)
  if #fields <= 16 then return call('HSET', key, unpack(fields)) end
  call('HSET', key, '', LONG, unpack(fields))
  call('HDEL', key, '')
end

local function short_hash(...)
  return redis.sha1hex(cmsgpack.pack(...)):sub(1, 16)
end

-- A reply that Python raises as the exception of this name.
local function refusal(exception, message)
  return {refused = exception, message = message}
end
