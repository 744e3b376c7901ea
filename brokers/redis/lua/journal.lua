local record, seconds, most = unpack(ARGV)
redis.call('XADD', KEYS[1], 'MINID', '~', (redis.call('TIME')[1] - seconds) .. '000', '*', 'record', record)
redis.call('XTRIM', KEYS[1], 'MAXLEN', '~', most)
return redis.call('EXPIRE', KEYS[1], seconds)
