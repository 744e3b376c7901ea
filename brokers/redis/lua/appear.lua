-- Makes the lease in KEYS[1], and deletes the abandoned ones that follow. A lease is
-- a stream that its holder reads beside the topic, so its reads fail once it has ended.
for _, lease in ipairs(KEYS) do redis.call('DEL', lease) end
if ARGV[3] == '0' then redis.call('XADD', KEYS[1], '*', 'channel', 'refused') end
redis.call('XGROUP', 'CREATE', KEYS[1], ARGV[1], '$', 'MKSTREAM')
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
