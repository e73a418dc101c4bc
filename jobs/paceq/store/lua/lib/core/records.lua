-- Records: Lua tables kept as MessagePack in a hash. A script reads each once, changes it in place, and
-- `run` writes back the ones that changed.

-- luacheck: globals db meta records
-- luacheck: read globals keys
-- luacheck: read globals FORMAT call each_call now

local Records = {}
Records.__index = Records

-- The records that the last call left, by their packed form. The next call mostly wants the same ones.
local left, leaving = {}, {}
each_call(function() left, leaving = leaving, {} end)

local function decode(packed)
  local record = left[packed] or cmsgpack.unpack(packed)
  left[packed] = nil -- one user only, since it is changed in place
  return record
end

local function encode(record)
  local packed = cmsgpack.pack(record)
  leaving[packed] = record
  return packed
end

records.decode, records.encode = decode, encode

function Records:remember(id, packed)
  self.stored[id] = packed
  self.loaded[id] = packed and decode(packed)
end

function Records:get(id)
  if self.loaded[id] == nil then
    self:remember(id, call('HGET', self.key, id))
  end
  return self.loaded[id] or nil
end

-- Reads many records in one command, so that `get` finds them.
function Records:preload(ids)
  local missing = {}
  for _, id in ipairs(ids) do
    if self.loaded[id] == nil then missing[#missing + 1] = id end
  end
  if #missing > 0 then
    for i, packed in ipairs(call('HMGET', self.key, unpack(missing))) do self:remember(missing[i], packed) end
  end
end

function Records:put(record)
  self.loaded[record.id] = record
  return record
end

function Records:drop(id)
  self.loaded[id] = false
end

function Records:save()
  for id, record in pairs(self.loaded) do
    local packed = record and encode(record)
    if packed ~= self.stored[id] then
      if packed then call('HSET', self.key, id, packed) else call('HDEL', self.key, id) end
    end
  end
end

-- `db.lanes` is the records in `keys.lanes`, and so on.
local Db = {}
function Db:__index(name)
  self[name] = setmetatable({key = keys[name], loaded = {}, stored = {}}, Records)
  return self[name]
end

each_call(function()
  db = setmetatable({}, Db)
  meta = db.meta:get('meta') or db.meta:put({id = 'meta', format = FORMAT, seen = now, back = 0})
end)
