-- Takes what does not come from reading the topic: the entries of dead consumers, due retries, and replays.
-- Returns the reclaimed entries of each source, the inbox's new ones, whether more can be reclaimed,
-- and the microseconds until the next retry is due, or -1.
local room, foreign_idle, draining = tonumber(ARGV[5]), ARGV[6], ARGV[7] == '1'
if not alive(me) then return lapsed end
if #ARGV > 7 then call('XACK', bell, group, unpack(ARGV, 8)) end

local function orphans(source)
  local ids = {}
  for _, pairs in ipairs(call('XINFO', 'CONSUMERS', source.key, source.group)) do
    local consumer = named(pairs)
    local ours = starts(consumer.name, leases)
    if not (ours and alive(consumer.name)) then
      if ours and (consumer.pending == 0 or source.key == bell) then
        call('XGROUP', 'DELCONSUMER', source.key, source.group, consumer.name)
      elseif consumer.pending > 0 and room > 0 then
        local idle = ours and 0 or foreign_idle
        for _, pending in ipairs(call('XPENDING', source.key, source.group, 'IDLE', idle, '-', '+', room, consumer.name)) do
          ids[#ids + 1] = pending[1]
        end
      end
    end
  end
  table.sort(ids, before)
  return ids
end

orphans({ key = bell, group = group })
local reclaimed = { {}, {} }
for i, source in ipairs(sources) do
  for _, id in ipairs(orphans(source)) do
    if room == 0 then break end
    reclaimed[i][#reclaimed[i] + 1] = claim(source, id, me)
    room = room - 1
  end
end
if room == 0 then return { reclaimed[1], reclaimed[2], {}, 1, 0 } end

local now = micros()
local due = call('ZRANGE', waiting, '-inf', draining and '+inf' or now, 'BYSCORE', 'LIMIT', 0, room)
for _, packed in ipairs(due) do call('XADD', inbox, '*', unpack(cmsgpack.unpack(packed), 3)) end
if #due > 0 then call('ZREMRANGEBYRANK', waiting, 0, #due - 1) end

local read = call('XREADGROUP', 'GROUP', inbox_group, me, 'COUNT', room, 'STREAMS', inbox, '>')
local fresh = read and read[1][2] or {}
local next_due = call('ZRANGE', waiting, 0, 0, 'WITHSCORES')[2]
local wait = #fresh == room and 0 or next_due and math.max(0, next_due - now) or -1
return { reclaimed[1], reclaimed[2], fresh, 0, wait }
