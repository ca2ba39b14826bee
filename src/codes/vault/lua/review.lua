-- Renews the claims on the entries from ARGV[4] on, and takes over those idle for ARGV[3].
-- Returns the latter, the queue's depth, and its oldest message's age.

if depth == 0 then
  return { {}, 0, 0 }
end
call('EXPIRE', queue_key, QUEUE_KEPT)
if #ARGV > 3 then
  local held = { unpack(ARGV, 4) }
  table.insert(held, 'JUSTID')
  call('XCLAIM', queue_key, GROUP, CONSUMER, '0', unpack(held))
end
local lapsed = {}
for i, pending in ipairs(call('XPENDING', queue_key, GROUP, 'IDLE', ARGV[3], '-', '+', most)) do
  lapsed[i] = pending[1]
end
local claimed = #lapsed > 0 and call('XCLAIM', queue_key, GROUP, CONSUMER, '0', unpack(lapsed)) or {}
return { parcels_of(claimed), depth, age_of(call('XRANGE', queue_key, '-', '+', 'COUNT', '1')[1][1]) }
