-- Returns what is known of a name: its subscription's record, whether it was declared a parking
-- queue, and the length, the number of groups and the last id of its stream. Without one the length is -1.
local stream, subscriptions, parking = unpack(KEYS)
local record, declared = redis.call('HGET', subscriptions, ARGV[1]) or '', redis.call('SISMEMBER', parking, ARGV[1])
if redis.call('TYPE', stream).ok ~= 'stream' then return { record, declared, -1, 0, '' } end
local last = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
return { record, declared, redis.call('XLEN', stream), #redis.call('XINFO', 'GROUPS', stream), last and last[1] or '' }
