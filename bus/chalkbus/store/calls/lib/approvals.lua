-- The sorted set `approvals` has the calls that can be decided, by when they expire.

-- For the held call of a cancelled request. Its connector ends it, but may be slow or down.
local function close_approval(id, message)
  local record = P .. 'call:' .. id
  if call('HGET', record, 'message') == message and call('ZREM', P .. 'approvals', id) == 1 then
    call('HSET', record, 'cancelled', 1)
  end
end
