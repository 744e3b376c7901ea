-- Returns, for each group of a topic: its name, how many entries were trimmed
-- before it read them, and the age in seconds of its oldest unread entry.
if call('TYPE', KEYS[1]).ok ~= 'stream' then return {} end
local stream, report = named(call('XINFO', 'STREAM', KEYS[1])), {}
local trimmed = stream['max-deleted-entry-id'] == '0-0' and stream['entries-added'] - stream.length or 0
for _, pairs in ipairs(call('XINFO', 'GROUPS', KEYS[1])) do
  local info = named(pairs)
  local last = info['last-delivered-id']
  local unread = call('XRANGE', KEYS[1], '(' .. last, '+', 'COUNT', 1)[1]
  local overtaken = unread and unread[1] == stream['first-entry'][1] and info['entries-read']
  report[#report + 1] = {
    info.name,
    overtaken and math.max(0, trimmed - info['entries-read']) or 0,
    unread and micros() / 1000000 - unread[1]:match('%d+') / 1000 or 0,
  }
end
return report
