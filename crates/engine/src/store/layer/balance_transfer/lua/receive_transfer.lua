-- Stores a balance to which a transfer has been added, unless that transfer was received before.
--
-- KEYS[1]  the balance.
-- KEYS[2]  a hash: for each key that has sent a transfer, the number of its latest one.
-- ARGV[1]  the deadline, which is ignored because a late change is still correct.
-- ARGV[2]  the id of the sending key.
-- ARGV[3]  the transfer's number.
-- ARGV[4]  the value that the caller read, or an empty string.
-- ARGV[5]  the new value.
--
-- The reply is 1 if the transfer has been received, now or earlier, and 0 if the caller must read the balance again.

if tonumber(redis.call('HGET', KEYS[2], ARGV[2]) or 0) >= tonumber(ARGV[3]) then
  return 1
elseif (redis.call('MGET', KEYS[1])[1] or '') ~= ARGV[4] then
  return 0
end
redis.call('HSET', KEYS[2], ARGV[2], ARGV[3])
redis.call('SET', KEYS[1], ARGV[5])
return 1
