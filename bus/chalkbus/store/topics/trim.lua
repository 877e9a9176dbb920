-- Fires a topic's timers and drops what every reader has finished, by age and by number.
-- in:  topic, the time before which finished entries go whatever their age, retention in
--      milliseconds, max_finished, max_backlog
-- out: {1 if there is more to do at once, else 0; the time of the oldest finished entry left, or 0}
-- @include pages
-- @include topics
local topic, cutoff, retention = arg(), tonumber(arg()), tonumber(arg())
local keep, max_backlog = tonumber(arg()), tonumber(arg())
local stream, mark = P .. 'topic:' .. topic, P .. 'trimmed:' .. topic
local groups = backlogs(topic)
-- With no subscriber nothing is finished: the entries wait for the first one.
local oldest = math.max(#groups > 0 and cutoff or 0, now() - retention)
local oldest_kept = 0
local BATCH = 5000

local function first_ids(from, to, most)
  local ids = {}
  local more = read_page(stream, from, to, false, most, function(item) ids[#ids + 1] = item[1] end)
  return ids, more ~= ''
end

-- One unfinished entry, postponed for days, would keep all that follow it from being trimmed. So
-- finished ones up to `read` are deleted singly. The search starts over once an hour, or within
-- seconds while room is short.
local function trim_past_pending(read, excess)
  local from = call('HGET', mark, 'entry')
  local page, more = first_ids(from and '(' .. from or '-', read, 200)
  if not more and cutoff > 0 then call('EXPIRE', mark, 3, 'LT') end
  if #page == 0 then return false end
  local held = {}
  for _, group in ipairs(groups) do
    local count = group.pending + 1
    for _, row in ipairs(call('XPENDING', stream, group.name, page[1], page[#page], count)) do
      held[row[1]] = true
    end
  end
  local passed
  for _, entry in ipairs(page) do
    if not held[entry] then
      if excess <= 0 and entry_ms(entry) >= oldest then
        oldest_kept, more = entry_ms(entry), false
        break
      end
      excess = excess - call('XDEL', stream, entry)
    end
    passed = entry
  end
  if passed then
    call('HSET', mark, 'entry', passed)
    call('EXPIRE', mark, 3600, 'NX')
  end
  return more
end

-- Returns whether more is left to trim.
local function trim()
  -- Every reader has read up to `read`, and has finished all that is below `floor`.
  local last = field(call('XINFO', 'STREAM', stream), 'last-generated-id')
  local read = earlier_entry(last, last_read_by_all(groups) or last)
  local floor = entry_after(read)
  for _, group in ipairs(groups) do
    if group.pending > 0 then
      floor = earlier_entry(floor, call('XPENDING', stream, group.name)[2])
    end
  end

  -- "~" drops whole nodes and honours LIMIT; the exact trim after it has one node left to do.
  local aged = earlier_entry(floor, oldest .. '-0')
  if call('XTRIM', stream, 'MINID', '~', aged, 'LIMIT', BATCH) > BATCH / 2 then return true end
  call('XTRIM', stream, 'MINID', aged)

  -- A topic that nobody reads keeps as much as a backlog may hold, for its first subscriber.
  local needed = #groups == 0 and math.max(keep, max_backlog) or keep + unfinished(topic, groups)
  local excess = call('XLEN', stream) - needed
  if excess > 100 then
    local dropped = call('XTRIM', stream, 'MINID', '~', floor, 'LIMIT', math.min(excess, BATCH))
    excess = excess - dropped
    if dropped > 0 and excess > 100 then return true end
  end
  local first = first_ids('-', '+', math.max(1, math.min(excess, 100)))
  if #first == 0 then return false end
  if earlier_entry(floor, first[1]) == floor then
    return floor ~= entry_after(read) and (excess > 0 or entry_ms(floor) < oldest or cutoff > 0)
      and trim_past_pending(read, excess)
  end
  if #groups > 0 then oldest_kept = entry_ms(first[1]) end
  local kept_from = earlier_entry(floor, entry_after(first[#first]))
  -- A busy topic has a few to drop on every call, which is no reason to call again at once.
  local dropped = excess > 0 and call('XTRIM', stream, 'MINID', kept_from) or 0
  return dropped > 0 and dropped < excess
end

local more = is_stream(topic) and trim()
for _, group in ipairs(groups) do
  if group.passed then call('HSET', P .. 'passed', group.name .. '/' .. topic, group.passed) end
end

local due = fire_timers(topic)
save_counts()

-- A topic with no reader, message or timer leaves nothing behind.
if #groups == 0 and not due and redis.pcall('XLEN', stream) == 0 then
  -- A closed group stays until its agent is retired.
  if not is_stream(topic) or #call('XINFO', 'GROUPS', stream) == 0 then call('DEL', stream) end
  call('DEL', P .. 'wake:' .. topic)
  call('SREM', P .. 'topics', topic)
  call('HDEL', P .. 'stats', 'published\t' .. topic)
end
return {(more or (due and due <= now())) and 1 or 0, oldest_kept}
