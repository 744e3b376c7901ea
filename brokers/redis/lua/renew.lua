if not alive(KEYS[1]) then return { err = 'LAPSED the lease has ended' } end
return call('PEXPIRE', KEYS[1], ARGV[1])
