-- The effects of tool calls. store/calls/calls.py builds their arguments.
-- @include effect_tables
-- @include journal
-- @include approvals
-- @include cancels

-- Refuses with "taken" when another try has taken the call over.
function checks.own_call(at)
  if call('HGET', P .. 'call:' .. ARGV[at], 'nonce') ~= ARGV[at + 1] then return 'taken', '' end
end

-- The latest word on a call. For a step of `pipeline` that may be a person's ruling, its dead
-- letter, or the note that a connector of the first release leaves.
local function latest_word(id, pipeline)
  local state, result = unpack(call('HMGET', P .. 'call:' .. id, 'state', 'result'))
  if pipeline == '' then return result end
  local retry, ruling, note = unpack(call('HMGET', P .. 'call:' .. pipeline,
    'note:retry:' .. id, 'note:ruling:' .. id, 'note:' .. id))
  local finished = (state == 'done' or state == 'over' or state == 'unknown') and result
  return retry or ruling or finished or call('HGET', P .. 'task:' .. id, 'answer') or result or note
end

-- Signals a wait once there is other word on the call than what the run has seen.
function writes.await_call(at)
  local run, step, id, seen, pipeline = unpack(ARGV, at, at + 4)
  local word = latest_word(id, pipeline)
  if word and word ~= seen then
    journal.signal(run, step, word)
  else
    journal.register(run, step, 'call:' .. id)
  end
end

function writes.close_on_cancel(at)
  local run, id, message, trace, tasks = unpack(ARGV, at, at + 4)
  call('HSET', journal.key(run), 'held', id)
  if cancels.cover(trace, tasks) then close_approval(id, message) end
end

function writes.call_news(at)
  journal.signal_waiters('call:' .. ARGV[at], ARGV[at + 1])
end

function writes.note_call(at)
  local record = P .. 'call:' .. ARGV[at]
  if call('EXISTS', record) == 1 then call('HSET', record, ARGV[at + 1], ARGV[at + 2]) end
end
