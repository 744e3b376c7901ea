-- Frees what every group has finished, and resets the idle time by which other libraries judge a consumer dead.
local keep_millis, stale_millis = tonumber(ARGV[5]), ARGV[6]
local topic_name, trims_any, is_topics_queue = ARGV[7], ARGV[8] == '1', ARGV[9] == '1'
local most = 200000 -- entries at a time, which takes tens of milliseconds

local function after(id)
  local time, sequence = id:match('(%d+)-(%d+)')
  return #sequence > 14 and id or string.format('%s-%d', time, sequence + 1)
end

local function trim(key, floor)
  for _, pairs in ipairs(call('XINFO', 'GROUPS', key)) do
    local info = named(pairs)
    local unread = after(info['last-delivered-id'])
    local pending = info.pending > 0 and call('XPENDING', key, info.name)[2]
    if not floor or before(unread, floor) then floor = unread end
    if pending and before(pending, floor) then floor = pending end
  end
  if call('XTRIM', key, 'MINID', '~', floor, 'LIMIT', most) < most / 2 then call('XTRIM', key, 'MINID', floor) end
end

for _, source in ipairs(sources) do
  -- It fails if the group is gone, and then nothing may be trimmed.
  for _, pending in ipairs(call('XPENDING', source.key, source.group, 'IDLE', stale_millis, '-', '+', 10000, me)) do
    local id = pending[1]
    if call('XRANGE', source.key, id, id)[1] then call('XCLAIM', source.key, source.group, me, 0, id, 'JUSTID') end
  end
end
if call('SISMEMBER', parking, topic_name) == 1 then
  -- A letter that the queue's own route has handled is no longer parked. Any other group only looks.
  if is_topics_queue then trim(topic) end
elseif trims_any or call('SISMEMBER', own_topics, topic_name) == 1 then
  trim(topic, string.format('%d-0', math.max(0, micros() / 1000 - keep_millis)))
end
trim(inbox)
return alive(me) and 0 or lapsed
