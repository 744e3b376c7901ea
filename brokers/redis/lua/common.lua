local call = redis.call

local function named(pairs)
  local t = {}
  for i = 1, #pairs, 2 do t[pairs[i]] = pairs[i + 1] end
  return t
end

local function micros()
  local time = call('TIME')
  return time[1] * 1000000 + time[2]
end

local function starts(text, prefix) return text:sub(1, #prefix) == prefix end

-- A killed process loses its channel at once, and one that is cut off its key. A lease with an entry has no channel.
local function alive(lease)
  return call('EXISTS', lease) == 1 and (call('PUBSUB', 'NUMSUB', lease)[2] > 0 or call('XLEN', lease) > 0)
end

local function group_info(key, name)
  if call('EXISTS', key) == 0 then return end
  for _, pairs in ipairs(call('XINFO', 'GROUPS', key)) do
    local info = named(pairs)
    if info.name == name then return info end
  end
end

