#!lua flags=no-writes
-- Takes: name.
-- Gives: how many jobs of the queue are waiting, delayed or running.

local size = 0
for _, packed in ipairs(call('HVALS', keys.gates)) do
  local gate = cmsgpack.unpack(packed)
  if gate.queue == args.name then size = size + gate.waiting + gate.delayed + gate.running end
end
return {size = size}
