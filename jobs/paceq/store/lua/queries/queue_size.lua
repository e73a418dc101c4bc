#!lua flags=no-writes
-- Counts the jobs of a queue.
--
-- Takes:
--   name   The queue's name.
-- Gives `size`, the number of its jobs that are waiting, delayed or running.

-- luacheck: read globals keys
-- luacheck: read globals args call

local size = 0
for _, packed in ipairs(call('HVALS', keys.groups)) do
  local group = cmsgpack.unpack(packed)
  if group.queue == args.name then size = size + group.waiting + group.delayed + group.running end
end
return {size = size}
