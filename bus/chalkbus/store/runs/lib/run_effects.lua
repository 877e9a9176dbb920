-- The effects of runs and tasks. store/runs/writes.py builds their arguments.
-- @include effect_tables
-- @include tasks
-- @include flows
-- @include mailbox
-- @include budgets
-- @include batches

function writes.open_journal(at)
  local run, sub, entry = ARGV[at], committing.sub, committing.entry
  call('HSET', journal.key(run), 'at', sub.name .. ' ' .. entry)
  call('PERSIST', journal.key(run)) -- the first release gave it a TTL
  flows.track(sub, entry, ARGV[at + 1], run)
end

function checks.checkpoint(at)
  if call('HEXISTS', journal.key(ARGV[at]), ARGV[at + 1]) == 1 then return 'stored', '' end
end

function writes.step_span(at)
  local members = batches.members(committing.sub, committing.entry)
  add_span(committing.sub, members and members[#members] or committing.entry, 'step', ARGV[at])
end

-- in:  run, step, result, span, notes
function writes.checkpoint(at)
  local sub, entry, step = committing.sub, committing.entry, ARGV[at + 1]
  -- A run that gets further is not to blame for the workers that it has lost.
  if has(sub, 'tries') then set_tries(sub, entry, tries(sub, entry), 0) end
  call('HSET', journal.key(ARGV[at]), step, ARGV[at + 2], 'm:' .. step, ARGV[at + 4])
  writes.step_span(at + 3)
end

function writes.pin(at)
  journal.pin(ARGV[at], ARGV[at + 1], ARGV[at + 2])
end

function writes.signal(at)
  journal.signal(ARGV[at], ARGV[at + 1], ARGV[at + 2])
end

function writes.unregister(at)
  journal.unregister(ARGV[at], ARGV[at + 1])
end

-- A result that came before the try listened is sent now.
function writes.listen(at)
  local key, step, inbox = journal.key(ARGV[at]), ARGV[at + 1], ARGV[at + 2]
  call('HSET', key, 'inbox', inbox)
  local result = call('HGET', key, 'r:' .. step)
  if result then journal.tell(inbox, step, result) end
end

function writes.await_task(at)
  local run, id = ARGV[at], ARGV[at + 1]
  local answer = call('HGET', P .. 'task:' .. id, 'answer')
  if answer then
    journal.signal(run, id, answer)
  else
    journal.register(run, id, 'task:' .. id)
  end
end

function writes.await_mail(at)
  local run, step, agent, match, terms = unpack(ARGV, at, at + 4)
  if not mailbox.take(agent, match, run, step, terms) then
    journal.register(run, step, 'mail:' .. match, terms)
  end
end

function writes.await_cancel(at)
  local run, step = ARGV[at], ARGV[at + 1]
  call('HSET', journal.key(run), 'cancel', step)
  if cancels.cover(ARGV[at + 2], ARGV[at + 3]) then journal.signal(run, step, 'cancelled') end
end

function writes.keep_mail(at)
  local run, agent = ARGV[at], ARGV[at + 1]
  call('HSET', journal.key(run), 'mailbox', agent)
  call('ZADD', P .. 'mail-readers:' .. agent, ARGV[at + 2], run)
end

function writes.file_mail(at)
  mailbox.file(unpack(ARGV, at, at + 3))
end

function writes.emit(at)
  local run, scope, trace, agent, ids, kind, payload, ttl, most = unpack(ARGV, at, at + 8)
  local id = events.add(trace, ttl, most, 'kind', 'emit', 'agent', agent, 'tasks', ids,
    'run', run, 'scope', scope, 'type', kind, 'payload', payload)
  if call('HSETNX', P .. 'unconfirmed:' .. run, scope, id) == 1 then
    call('HSET', P .. 'unconfirmed:' .. run, '', trace .. ' ' .. agent .. ' ' .. ids)
  end
end

function writes.reset_events(at, last)
  local only = {}
  for i = at + 1, last do only[ARGV[i]] = true end
  events.reset(ARGV[at], only)
end

-- Refuses with "duplicate", and the first trace id.
function checks.new_task(at)
  local trace = call('HGET', P .. 'task:' .. ARGV[at], 'trace')
  if trace then return 'duplicate', trace end
end

-- Follows the publish of the task's message.
function writes.open_task(at, last)
  local key = 'task:' .. ARGV[at]
  call('DEL', P .. key)
  call('HSET', P .. key, 'entry', committing.published, unpack(ARGV, at + 2, last))
  expire_unless_pinned(key, ARGV[at + 1])
end

function writes.reply(at)
  tasks.reply(ARGV[at], ARGV[at + 1], ARGV[at + 2] ~= '' and ARGV[at + 2] or nil)
end

function writes.answer(at)
  local sub, body = committing.sub, ARGV[at + 1]
  if ARGV[at + 3] == '1' and not tasks.decided_by(sub) then return end
  local id = tasks.reply(ARGV[at], body, ARGV[at + 2] ~= '' and ARGV[at + 2] or nil)
  if id then tasks.close(id, body, sub.agent) end
end
