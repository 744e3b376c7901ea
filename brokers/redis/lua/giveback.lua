-- Passes entries, as pairs of a source's number and an id, to an owner that is never alive.
for i = 5, #ARGV, 2 do
  local source, id = sources[tonumber(ARGV[i])], ARGV[i + 1]
  if call('XPENDING', source.key, source.group, id, id, 1, me)[1] then claim(source, id, leases .. 'returned') end
end
ring()
return 0
