-- Returns a subscription's ready messages and waiting retries, or nil if its group is gone.
local topic, inbox, waiting = unpack(KEYS)
local leases, group, inbox_group = unpack(ARGV)

local function ready(key, name)
  local info = group_info(key, name)
  if not info then return end
  local length, count = call('XLEN', key), info.lag
  local unread = '(' .. info['last-delivered-id']
  if count ~= 0 and not call('XRANGE', key, unread, '+', 'COUNT', 1)[1] then
    count = 0 -- The lag can include entries that someone trimmed.
  elseif not count then -- After an XDEL Redis cannot tell, and only a short backlog is cheap to count.
    count = #call('XRANGE', key, unread, '+', 'COUNT', 100)
    if count == 100 then count = math.max(count, length - info.pending) end
  end
  count = math.min(count, length)
  for _, pairs in ipairs(call('XINFO', 'CONSUMERS', key, name)) do
    local consumer = named(pairs)
    if starts(consumer.name, leases) and not alive(consumer.name) then count = count + consumer.pending end
  end
  return count
end

local fresh = ready(topic, group)
if not fresh then return false end
local due = call('ZCOUNT', waiting, '-inf', micros())
return { fresh + (ready(inbox, inbox_group) or 0) + due, call('ZCARD', waiting) - due }
