#!lua
-- Stores one job. Repeating it adds nothing.
--
-- Takes: send, with the entry as a blob; address, to be woken when a full backlog has room;
--        full (see memory.lua), with sender (the id of the running job that sends, and its batch's name).
-- Gives: id, or full if the backlog is.

-- luacheck: read globals memory singles
-- luacheck: read globals args next_blob

local packed = next_blob()
if args.full and not memory.takes_send(args.sender, packed) then return memory.refusal() end
local id = singles.send(args.send, packed)
return {id = id, full = not id or nil}
