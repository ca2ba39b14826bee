-- Takes a balance from its key for a transfer, unless an earlier transfer is unfinished.
--
-- KEYS[1]  the balance.
-- KEYS[2]  a hash: `number` counts the transfers from this key, `to` is the id of the latest one's receiving key, and
--          `value` has its balance while it is unfinished.
-- ARGV[1]  the deadline, which is ignored because a late transfer is finished by the next request.
-- ARGV[2]  the number of a transfer that the caller has finished, or 0.
-- ARGV[3]  the id of the key that receives a new transfer.
--
-- The reply is {number, to, value} of the transfer to finish, or nil if there is none.

local number = tonumber(redis.call('HGET', KEYS[2], 'number') or 0)
if number > 0 and number == tonumber(ARGV[2]) then
  redis.call('HDEL', KEYS[2], 'value')
end
local value = redis.call('HGET', KEYS[2], 'value')
if not value then
  value, number = redis.call('MGET', KEYS[1])[1], number + 1
  if not value then
    return false
  end
  redis.call('HSET', KEYS[2], 'number', number, 'to', ARGV[3], 'value', value)
  redis.call('DEL', KEYS[1])
end
return { number, redis.call('HGET', KEYS[2], 'to'), value }
