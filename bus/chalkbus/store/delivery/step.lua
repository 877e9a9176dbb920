-- A worker's one round trip: settles what it finished, then claims more. Safe to repeat.
-- in:  agent, token, step number, how many to claim, how many of its steps have claimed any,
--      "TOPIC ENTRY" of the quarantined message that is about to run alone (or ""), the worker's
--      limits, when it started, the topics (counted pairs of name and flags: "o" if it is ordered,
--      "u" if no limit covers it), counters (counted pairs), then settlements:
--        verb, topic, entry, span, the verb's arguments, effects
--          done
--          fail         delay
--          postpone     delay
--          suspend      due time, what it waits for, the steps of those waits
--          dead_letter  reason, attempts, error, traceback
--          set_apart    the members of a batch that must run alone, why
--          write        the try goes on, and hears of a refusal
--          commit       the try goes on, unless it is refused
-- out: {} if the worker has lost its lease, else
--      {now, refusals as JSON rows, next due time or 0, {{topic, last entry or "", claims}...},
--       the version of the cancels, 1 if it has more to sort into queues, else 0}
-- @include effects
-- @include claim
local agent, token, step, want = arg(), arg(), tonumber(arg()), tonumber(arg())
local round, alone, own_limits, started = tonumber(arg()), arg(), arg(), arg()
local subs, by_topic = {}, {}
for i = 1, tonumber(arg()) do
  subs[i] = subscription(agent, arg())
  local flags = arg()
  subs[i].ordered, subs[i].unlimited = string.find(flags, 'o'), string.find(flags, 'u')
  subs[i].holder = agent .. ' ' .. token .. ' ' .. subs[i].topic .. ' '
  subs[i].ended, subs[i].acks = {}, {}
  by_topic[subs[i].topic] = subs[i]
end

-- The fence. Only end_lease takes entries from a token, and it deletes this hash, so a worker
-- that passes still owns all it claimed. A gap in the numbers means that Redis lost writes.
local lease = P .. 'lease:' .. token
local state = call('HMGET', lease, 'step', 'refusals', 'alone', 'limits')
local previous = tonumber(state[1])
if previous ~= step - 1 and previous ~= step then return {} end

if previous == step then
  -- The reply was lost, and with it the claims: send all that the token owns.
  local found = {}
  for i, sub in ipairs(subs) do
    found[i] = {sub.topic, '', {}}
    for _, entry in ipairs(owned(sub, token)) do
      -- One that was deleted by hand is claimed empty, and dead-lettering finds it missing.
      table.insert(found[i][3], full_claim(sub, entry, read_entry(sub, entry) or {}))
    end
  end
  return {now(), state[2] or '', now(), found, cancels.version(), 0}
end
-- A full Redis refuses only a script's first write, and never a deletion. So work can drain.
call('HDEL', lease, 'refusals')
call('HSET', lease, 'step', step)
if own_limits ~= state[4] then limits.declare(agent, token, own_limits, started) end

for _ = 1, tonumber(arg()) do count(arg(), arg()) end

local ARGUMENTS = {fail = 1, postpone = 1, suspend = 3, dead_letter = 4, set_apart = 2}

-- Whether an ack is all that finishes a delivery. Those of one step then share a command.
local function is_plain(sub)
  local exists = sub.exists
  if exists.plain == nil then
    exists.plain = not (has(sub, 'copies') or has(sub, 'tries') or has(sub, 'keyed')
      or has(sub, 'tracked') or limits.of(agent).counted)
  end
  return exists.plain and not exists.tracked
end

function writes.leave_lane()
  leave_lane(committing.sub, committing.entry)
end

local any_cancel = cancels.version() ~= ''

-- Returns the kind and detail of a refusal. The worker keeps a refused entry, unless it is cancelled.
local function settle(verb, sub, entry, span)
  local at = cursor + 1
  cursor = cursor + (ARGUMENTS[verb] or 0)
  if sub.ended[entry] then return skip_effects() end
  local fields = any_cancel and cancels.touch(string.sub(span, 1, 32)) and read_entry(sub, entry)
  if fields and cancels.cover_entry(fields) and not cancels.spare(sub.topic, fields) then
    skip_effects()
    drop_cancelled(sub, entry, fields, #span > 32 and span or nil)
    sub.ended[entry] = true
    return 'cancelled', ''
  end

  committing.sub, committing.entry = sub, entry
  local refusal, detail = apply(sub.holder, entry)
  if refusal and verb ~= 'write' then
    sub.ended[entry] = true
    if refusal == 'conflict' then
      end_try(sub, entry)
      record(sub, entry, 'conflict', span)
    end
  end
  if refusal then return refusal, detail end

  if verb == 'done' and is_plain(sub) then
    sub.acks[#sub.acks + 1] = entry
    add_span(sub, entry, 'done', span)
  elseif verb == 'done' then
    finish(sub, entry)
    record(sub, entry, 'done', span)
  elseif verb == 'fail' or verb == 'postpone' then
    requeue(sub, entry, tonumber(ARGV[at]), tries(sub, entry) + (verb == 'fail' and 1 or 0), 0)
    record(sub, entry, verb == 'fail' and 'failed' or 'postponed', span)
  elseif verb == 'suspend' then
    suspend(sub, entry, unpack(ARGV, at, at + 2))
    record(sub, entry, 'suspended', span)
  elseif verb == 'dead_letter' then
    give_up(sub, entry, span, ARGV[at], tonumber(ARGV[at + 1]), ARGV[at + 2], ARGV[at + 3])
  elseif verb == 'set_apart' then
    set_apart(sub, entry, span, ARGV[at], ARGV[at + 1])
  end
end

local refusals, index = {}, 0
-- Redis rolls nothing back. So if one settlement breaks, those before it still need their acks.
local all_settled, problem = pcall(function()
  while cursor < #ARGV do
    local verb, topic, entry, span = unpack(ARGV, cursor + 1, cursor + 4)
    cursor = cursor + 4
    local refusal, detail = settle(verb, by_topic[topic], entry, span)
    if refusal then add_refusal(refusals, index, refusal, detail) end
    index = index + 1
  end
end)
for _, sub in ipairs(subs) do
  if #sub.acks > 0 then
    call('XACK', sub.stream, agent, unpack(sub.acks))
    count(sub.series .. 'done', #sub.acks)
  end
end
if not all_settled then error(problem, 0) end
local refused = table.concat(refusals, ',')
if refused ~= '' then call('HSET', lease, 'refusals', refused) end
-- Only now, so that a quarantined message whose own settlement breaks the script is blamed for it.
if alone ~= state[3] then call('HSET', lease, 'alone', alone) end

local found, first, sorting, shape = {}, math.huge, 0, limits.parse(own_limits)
for i = 1, #subs do
  -- Each round starts at another topic, so a busy one cannot starve the rest.
  local sub = subs[(i + round) % #subs + 1]
  local timer = fire_timers(sub.topic)
  local claims, last, due = claim(sub, token, want, shape, math.floor(round / #subs) % 2 == 1)
  first, want = math.min(first, timer or math.huge, due), want - #claims
  if sub.sorting then sorting = 1 end
  found[i] = {sub.topic, last or '', claims}
end
save_records()
return {now(), refused, first < math.huge and first or 0, found, cancels.version(), sorting}
