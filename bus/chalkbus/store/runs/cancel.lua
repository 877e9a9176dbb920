-- Cancels a task or a trace, and drops one page of its waiting and delayed work. Safe to repeat.
-- What is unread is dropped when it is claimed, and what is running by its worker.
-- in:  trace id, task id or "*", the member of `flows` to go on after (or "")
-- out: {the member to go on after, or ""}
-- @include deliveries
-- @include approvals
local trace, task, after, PAGE = arg(), arg(), arg(), 100
if after == '' then
  call('DEL', P .. 'cancel-version') -- after a deletion, a full Redis refuses no write of a script
  call('SET', P .. 'cancel-version', call('HINCRBY', P .. 'stats', 'cancels', 1))
  call('ZADD', P .. 'cancelled', now(), trace, now(), trace .. ' ' .. task)
  if task ~= '*' then tasks.close(task, '{"cancelled":true,"agent":""}', '') end
end

local function cancel_delivery(sub, entry)
  local fields = read_entry(sub, entry)
  if not fields or not cancels.cover_entry(fields) then return end
  if cancels.spare(sub.topic, fields) then
    local _, run = flows.tracked(sub, entry)
    if not run then return end
    local step, held = unpack(call('HMGET', journal.key(run), 'cancel', 'held'))
    if held then close_approval(held, field(fields, 'id')) end
    if step then journal.signal(run, step, 'cancelled') end
  elseif call('ZREM', sub.waits, entry) + call('ZREM', sub.ready, entry)
    + call('ZREM', sub.ready_copies, entry) > 0 then
    drop_cancelled(sub, entry, fields)
  end
end

local function cancel_timer(member, topic, timer)
  local entry = timer_entry(timer)
  local found = call('XRANGE', P .. 'delayed', entry, entry)[1]
  if found and cancels.cover_entry(found[2]) and not cancels.spare(topic, found[2]) then
    call('XDEL', P .. 'delayed', entry)
    call('ZREM', P .. 'timers:' .. topic, timer)
    call('ZREM', P .. 'flows', member)
  end
end

local members = flows.members(trace, after ~= '' and after or nil, PAGE)
for _, member in ipairs(members) do
  local sub, entry = flows.delivery(member)
  local topic, timer = string.match(member, ' timer (%S+) (%S+)$')
  if sub then cancel_delivery(sub, entry) elseif timer then cancel_timer(member, topic, timer) end
end
save_records()
return {#members == PAGE and members[PAGE] or ''}
