#!lua flags=allow-oom
-- Reads a batch's outcomes in order, up to the first item that has none yet.
--
-- Takes: name, start, count; address, to be woken when there is more. With a count of 0, that is at the end.
--        With failed_only, `start` skips over successes; with skip_pending, over items with no outcome.
-- Gives: a `Page` of records.py, with the outcomes attached.

-- luacheck: read globals batches entries inbox keys
-- luacheck: read globals PAGE_BYTES args attach call min

local batch, problem = batches.find(args.name)
if not batch then return problem end

local index, last, size = args.start, min(args.start + args.count, batch.total) - 1, 0
local step = 1 -- grows, so that a collector behind a slow item reads one field and not a thousand
while index <= last and size < PAGE_BYTES do
  local ids = {}
  for i = index, min(index + step - 1, last) do ids[#ids + 1] = i end
  for _, finished in ipairs(call('HMGET', keys.outcomes(batch.id), unpack(ids))) do
    if not finished and not args.skip_pending then
      last = -1
      break
    end
    if finished and not (args.failed_only and entries.state_of_finished(finished) == 'succeeded') then
      attach(finished)
    end
    index, size = index + 1, size + #(finished or '')
  end
  step = min(4 * step, 128)
end
if index == args.start and not batch.ended then inbox.watch('batch:' .. batch.id, args.count > 0 and index or 'end') end
return {progress = batches.progress(batch), next = index}
