-- A run's journal, the hash once:RUN. It lasts as long as the delivery or its dead letter.
--   at       "SUB ENTRY" of the delivery     inbox    where the running try hears of signals
--   r:STEP   "TIME BODY", a wait's result    k:STEP   the key on which that wait is registered
--   p:KEY    a key that is kept from expiring, and the TTL that it gets afterwards
--   waiting  what a suspended run waits for  cancel   the wait to signal if the flow is cancelled
--   held     the call whose approval a cancel closes
-- runs/journal.py lists the fields that only Python reads.
-- @include topics

local journal = {}

function journal.key(run)
  return P .. 'once:' .. run
end

local function send_reply(inbox, ticket, body)
  call('XADD', P .. 'inbox:' .. inbox, '*', 'ticket', ticket, 'body', body)
  call('EXPIRE', P .. 'inbox:' .. inbox, 3600)
end

-- `address` is "INBOX/PREFIX", where the prefix belongs to one try.
function journal.tell(address, step, result)
  local inbox, prefix = string.match(address, '^([^/]*)/?(.*)$')
  send_reply(inbox, prefix .. step, result)
end

function journal.unregister(run, step)
  local key = call('HGET', journal.key(run), 'k:' .. step)
  if not key then return end
  call('HDEL', P .. 'waiters:' .. key, run .. ' ' .. step)
  call('HDEL', journal.key(run), 'k:' .. step)
end

-- Gives a wait its result, and wakes the run. The first result wins. False if the run has ended.
function journal.signal(run, step, body)
  local key, result = journal.key(run), now() .. ' ' .. body
  local at, inbox = unpack(call('HMGET', key, 'at', 'inbox'))
  if not at then return false end
  if call('HSETNX', key, 'r:' .. step, result) == 0 then return true end
  journal.unregister(run, step)
  local name, topic, entry = string.match(at, '^([^/]*/(%S*)) (%S*)$')
  local due = name and tonumber(call('ZSCORE', P .. 'waits:' .. name, entry))
  if due then
    call('ZADD', P .. 'waits:' .. name, math.min(due, now()), entry)
    wake(topic)
  elseif inbox then
    journal.tell(inbox, step, result)
  end
  return true
end

-- Makes the next `signal_waiters` of `key` the result of this wait.
function journal.register(run, step, key, terms)
  if call('HEXISTS', journal.key(run), 'r:' .. step) == 1 then return end
  call('HSET', P .. 'waiters:' .. key, run .. ' ' .. step, terms or '')
  call('HSET', journal.key(run), 'k:' .. step, key)
end

function journal.signal_waiters(key, body)
  for _, waiter in ipairs(call('HKEYS', P .. 'waiters:' .. key)) do
    local run, step = string.match(waiter, '^(%S+) (%S+)$')
    call('HDEL', P .. 'waiters:' .. key, waiter)
    journal.signal(run, step, body)
  end
end

-- Keeps `key` for as long as the run lasts, and for `ttl` after that.
function journal.pin(run, key, ttl)
  if call('HSETNX', journal.key(run), 'p:' .. key, ttl) == 0 then return end
  call('HINCRBY', P .. 'pins', key, 1)
  call('PERSIST', P .. key)
end

-- Use it in place of PEXPIRE on any key that a run may pin.
local function expire_unless_pinned(key, ttl)
  if call('HEXISTS', P .. 'pins', key) == 0 then call('PEXPIRE', P .. key, ttl) end
end

function journal.delete(run)
  local key = journal.key(run)
  for _, name in ipairs(call('HKEYS', key)) do
    local kind, rest = string.match(name, '^(%a):(.*)$')
    if kind == 'k' then
      journal.unregister(run, rest)
    elseif kind == 'p' and call('HINCRBY', P .. 'pins', rest, -1) <= 0 then
      call('HDEL', P .. 'pins', rest)
      call('PEXPIRE', P .. rest, call('HGET', key, name))
    elseif name == 'mailbox' then
      call('ZREM', P .. 'mail-readers:' .. call('HGET', key, name), run)
    end
  end
  call('UNLINK', key, P .. 'unconfirmed:' .. run)
end
