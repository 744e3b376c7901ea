-- ARGV is a delay in microseconds, a nonce, and an entry's fields.
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
local time = redis.call('TIME')
local due = time[1] * 1000000 + time[2] + ARGV[1]
redis.call('ZADD', KEYS[2], due, cmsgpack.pack(ARGV))
if redis.call('ZCOUNT', KEYS[2], '-inf', due) == 1 then
  redis.call('XADD', KEYS[3], 'NOMKSTREAM', 'MAXLEN', 1, '*', 'ring', '')
end
return 1
