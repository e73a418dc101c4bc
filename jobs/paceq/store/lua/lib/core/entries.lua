-- An entry is a job as stored: the MessagePack array of `Entry` in records.py. Its last element, the payload,
-- is never decoded here.

-- luacheck: globals entries
-- luacheck: read globals now

local ARRAY_OF_7, EMPTY_PAYLOAD = '\151', '\196\0'

function entries.id(packed)
  local _, id = cmsgpack.unpack_one(packed, 1)
  return id
end

function entries.read(packed)
  local offset, id, attempts, losses, since, refused, costs = cmsgpack.unpack_limit(packed, 6, 1)
  return {
    id = id, attempts = attempts, losses = losses, since = since, refused = refused, costs = costs,
    packed = packed, offset = offset,
  }
end

function entries.write(entry)
  local head = cmsgpack.pack(entry.id, entry.attempts, entry.losses, entry.since, entry.refused, entry.costs)
  return ARRAY_OF_7 .. head .. entry.packed:sub(entry.offset + 1)
end

function entries.without_payload(packed)
  return packed:sub(1, (cmsgpack.unpack_limit(packed, 6, 1))) .. EMPTY_PAYLOAD
end

-- An outcome is stored as the array of `Finished` in records.py. Its entry comes first, behind its length,
-- because this MessagePack library cannot skip over a payload.
function entries.finished(packed, result, origin)
  return struct.pack('>BBI4', origin and 0x95 or 0x93, 0xce, #packed) .. packed .. result .. (origin or '')
end

local function end_of_entry(finished)
  return 6 + struct.unpack('>I4', finished, 3)
end

function entries.of_finished(finished)
  return entries.read(finished:sub(7, end_of_entry(finished)))
end

function entries.state_of_finished(finished)
  local _, state = cmsgpack.unpack_one(finished, end_of_entry(finished) + 1)
  return state
end

-- The outcome's state, its number of attempts, and its `Error` if it has one.
function entries.result_of_finished(finished)
  return select(2, cmsgpack.unpack_limit(finished, 3, end_of_entry(finished) + 1))
end

-- An item that had no JSON form is stored as its `repr`, on which the job must never be run.
function entries.is_stand_in(finished)
  local _, attempts, why = entries.result_of_finished(finished)
  return attempts == 0 and why[1] == 'EncodeError'
end

-- The entry of a finished job, as if it were new.
function entries.renewed(finished)
  local entry = entries.of_finished(finished)
  entry.attempts, entry.losses, entry.since, entry.refused, entry.costs = 0, 0, now, 0, {}
  return entries.write(entry)
end

function entries.bytes(blobs)
  local bytes = 0
  for _, blob in ipairs(blobs) do bytes = bytes + #blob end
  return bytes
end
