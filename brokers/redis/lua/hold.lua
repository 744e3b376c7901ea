-- Gives a parking queue to the holder of a lease, unless a live one has it.
local holder = call('GET', KEYS[1])
if holder and alive(holder) then return 0 end
call('SET', KEYS[1], ARGV[1])
return 1
