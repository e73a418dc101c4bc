-- Handles the requests of `Limit.acquire`.
--
-- A request is a single job that stands in line for a caller of `acquire`, on a queue that only the caller's process
-- serves. Claiming the job grants the request, so callers obey the same limits and the same order as jobs. Requests are
-- made and withdrawn inside the process's exchanges, which lets any number of callers share one round trip.

-- luacheck: globals requests
-- luacheck: read globals entries keys singles
-- luacheck: read globals call next_blob

-- `changes` is a `Requests`. The entries of its new requests are the next blobs.
function requests.apply(changes)
  for _, id in ipairs(changes.withdrawn or {}) do singles.delete(id) end
  for _, send in ipairs(changes.asked or {}) do singles.send(send, next_blob()) end
end

-- Returns an `Ended` for each of these requests that is no longer in line. The store fails a request that
-- can never start, and drops the requests of a lease that has expired.
function requests.ended(ids)
  local ended = {}
  for i, lane in ipairs(call('HMGET', keys.jobs, unpack(ids))) do
    if not lane then
      local done, state, _, why = call('GET', keys.done(ids[i]))
      if done then
        state, _, why = entries.result_of_finished(done)
        singles.forget_outcome(ids[i])
      end
      ended[#ended + 1] = {id = ids[i], error = state == 'failed' and why or nil}
    end
  end
  return ended
end
