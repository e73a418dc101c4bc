-- A request is a single job that stands in line for a caller of `Limit.acquire`, and that only the caller's process can
-- claim. Requests come and go inside that process's exchanges, so any number of callers share a round trip.

-- luacheck: globals requests
-- luacheck: read globals entries keys singles
-- luacheck: read globals call next_blob

-- `changes` is a `Requests` of records.py. The entries of its new requests are the next blobs.
function requests.apply(changes)
  for _, id in ipairs(changes.withdrawn or {}) do singles.delete(id) end
  for _, send in ipairs(changes.asked or {}) do singles.send(send, next_blob()) end
end

-- An `Ended` of records.py for each of these requests that is no longer in line. The store fails a request that can
-- never start, and drops the requests of a lease that it has given up.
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
