#!lua flags=allow-oom
-- Reads a batch's outcomes in order, up to the first item that has none yet.
--
-- Takes:
--   name           The batch's name.
--   start, count   The first index, and the most items to look at.
--   failed_only    Whether to leave out the items that succeeded.
--   skip_pending   Whether to read on past items that have no outcome.
--   address        Optional. Where to send a wake-up when the item at `start` has its outcome. With a `count` of 0, the
--                  wake-up comes when the batch ends.
-- Gives a `Page` with the outcomes attached, or a refusal.

-- luacheck: read globals batches collectors entries inbox payloads
-- luacheck: read globals PAGE_BYTES args attach min

local batch, problem = batches.find(args.name)
if not batch then return problem end

local index, last, size = args.start, min(args.start + args.count, batch.total) - 1, 0
-- The step starts small and grows, so that a collector behind a slow item reads one field and not a thousand.
local step, has_references = 1, payloads.has_any(batch)
while index <= last and size < PAGE_BYTES do
  local ids = {}
  for i = index, min(index + step - 1, last) do ids[#ids + 1] = i end
  for _, finished in ipairs(collectors.read(batch, ids, PAGE_BYTES - size)) do
    if not finished and not args.skip_pending then
      last = -1
      break
    end
    if finished and not (args.failed_only and entries.state_of_finished(finished) == 'succeeded') then
      attach(finished)
    end
    index = index + 1
    if finished then size = size + (has_references and payloads.finished_size(finished) or #finished) end
    if size >= PAGE_BYTES then break end
  end
  step = min(4 * step, 128)
end
if index == args.start and not batch.ended then inbox.watch('batch:' .. batch.id, args.count > 0 and index or 'end') end
return {progress = batches.progress(batch), next = index}
