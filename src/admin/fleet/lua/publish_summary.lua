-- Stores an instance's summary, and keeps the instance on the list of instances.
--
-- KEYS[1]  the list: `ID:MINUTE ` for each instance, with the minute in which it was last seen.
-- KEYS[2]  the instance's summary. It is stored after the time and a space.
-- KEYS[3]  the flag that somebody is watching.
-- ARGV[1]  the deadline.
-- ARGV[2]  the instance's id.
-- ARGV[3]  the summary.
-- ARGV[4]  the summary's lifetime in milliseconds, which must be at most LISTED_MINUTES.
--
-- The reply is nil if the deadline has passed. Otherwise it is {the time, 1 if somebody is watching}.

local LISTED_MINUTES = 5

local now, id = redis_time(), ARGV[2]
-- A late call must not make an old summary look new.
if now > ARGV[1] + 0 then
  return false
end
redis.call('SET', KEYS[2], string.format('%d %s', now, ARGV[3]), 'PX', ARGV[4])

local values, minute = redis.call('MGET', KEYS[1], KEYS[3]), math.floor(now / 60e6)
local list, own_entry = values[1] or '', string.format('%s:%d ', id, minute)
-- Each instance rewrites the list only once a minute, so most calls do not parse it.
if not string.find(list, own_entry, 1, true) then
  local entries = { own_entry }
  for entry, other_id, seen in string.gmatch(list, '((%x+):(%d+) )') do
    if other_id ~= id and minute - seen <= LISTED_MINUTES then
      entries[#entries + 1] = entry
    end
  end
  redis.call('SET', KEYS[1], table.concat(entries), 'PX', (LISTED_MINUTES + 1) * 60000)
end
return { now, values[2] and 1 or 0 }
