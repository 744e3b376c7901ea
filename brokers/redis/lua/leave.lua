-- Ends a consumer. Whatever it still holds is then for the others to reclaim.
call('DEL', me)
call('XGROUP', 'DELCONSUMER', bell, group, me)
for _, source in ipairs(sources) do
  if not call('XPENDING', source.key, source.group, '-', '+', 1, me)[1] then
    call('XGROUP', 'DELCONSUMER', source.key, source.group, me)
  end
end
ring()
return 0
