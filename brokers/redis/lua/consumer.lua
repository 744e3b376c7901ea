-- What the scripts of a consumer share. Their own arguments start at ARGV[5].
local topic, inbox, waiting, bell, parking, own_topics = unpack(KEYS)
local leases, me, group, inbox_group = unpack(ARGV, 1, 4)
local sources = { { key = topic, group = group }, { key = inbox, group = inbox_group } }
local lapsed = { err = 'LAPSED the consumer\'s lease has ended' }

-- The parts of an id are too large for Lua's numbers.
local function before(a, b)
  local a_time, b_time = a:match('%d+'), b:match('%d+')
  if #a_time ~= #b_time then return #a_time < #b_time end
  if a_time ~= b_time then return a_time < b_time end
  if #a ~= #b then return #a < #b end
  return a < b
end

local function ring() call('XADD', bell, 'NOMKSTREAM', 'MAXLEN', 1, '*', 'ring', '') end

-- Redis forgets a pending entry that is claimed after its body has gone, so a notice takes its place.
local function claim(source, id, owner)
  local entry = call('XCLAIM', source.key, source.group, owner, 0, id)[1]
  if not entry then
    call('XADD', inbox, '*', '_watermill_message_uuid', id, 'x-trimmed-from', source.key)
  end
  return entry
end

