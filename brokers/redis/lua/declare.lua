-- Returns whether the topic is a stream that someone else made.
local topic, inbox, bell, letters, subscriptions, parking, own_topics = unpack(KEYS)
local prefix, queue, record, group, inbox_group, parks_in, topic_name = unpack(ARGV)

for _, key in ipairs({ topic, inbox, bell, letters }) do
  local kind = call('TYPE', key).ok
  if kind ~= 'stream' and kind ~= 'none' then
    return { err = 'ERR the key ' .. cjson.encode(key) .. ' holds a ' .. kind .. ', not a stream' }
  end
end
-- Redis has checked the keys. These are the commands that the first failure needs.
for _, needed in ipairs({ { 'XADD', letters, '*', 'f', 'v' }, { 'XACK', topic, 'g', '0' }, { 'XCLAIM', topic, 'g', 'c', '0', '0' },
  { 'ZADD', inbox, '0', 'm' }, { 'ZCOUNT', inbox, '0', '0' }, { 'ZREMRANGEBYRANK', inbox, '0', '0' } }) do
  if not redis.acl_check_cmd(unpack(needed)) then
    return { err = 'NOPERM the user may not run ' .. needed[1] .. ', which retrying and parking need' }
  end
end

local known = call('HGET', subscriptions, queue)
if known and known ~= record then
  local old = cjson.decode(known)
  if (prefix .. old.topic ~= topic or old.group ~= group) and group_info(prefix .. old.topic, old.group) then
    return { err = 'ERR the queue is already the group ' .. cjson.encode(old.group) .. ' of the topic ' .. cjson.encode(old.topic) ..
      '; choose another Group or Queue, or destroy that group' }
  end
end

if call('EXISTS', topic) == 0 then call('SADD', own_topics, topic_name) end
for _, wanted in ipairs({ { topic, group }, { inbox, inbox_group }, { bell, group } }) do
  if not group_info(wanted[1], wanted[2]) then call('XGROUP', 'CREATE', wanted[1], wanted[2], '0', 'MKSTREAM') end
end
if call('EXISTS', letters) == 0 then call('XADD', letters, 'MAXLEN', 0, '*', 'empty', '') end
if known ~= record then call('HSET', subscriptions, queue, record) end
call('SADD', parking, parks_in)
return call('SISMEMBER', own_topics, topic_name) + call('SISMEMBER', parking, topic_name) == 0 and 1 or 0
