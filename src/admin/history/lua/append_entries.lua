-- Adds entries to the history, and drops the oldest of each kind that has too many.
--
-- KEYS[1]  the history, a hash: KIND has the number of the kind's latest entry, and KIND:NUMBER has `TIME JSON`.
-- KEYS[2]  the number of this writer's latest batch, by which a batch that is sent again is recognized.
-- ARGV[1]  the deadline, which is ignored because a late entry is still correct.
-- ARGV[2]  the batch's number.
-- ARGV[3]  how many entries of each kind are kept.
-- ARGV[4]  and the rest: for each entry, its kind and its JSON.

local WRITER_LIFETIME_MS = 7 * 86400 * 1000

if tonumber(redis.call('GET', KEYS[2]) or 0) >= tonumber(ARGV[2]) then
  return redis.status_reply('stored')
end
local now = redis_time()
for index = 4, #ARGV, 2 do
  local kind = ARGV[index]
  local number = (redis.call('HGET', KEYS[1], kind) or 0) + 1
  redis.call('HDEL', KEYS[1], string.format('%s:%d', kind, number - ARGV[3]))
  local field, entry = string.format('%s:%d', kind, number), string.format('%d %s', now, ARGV[index + 1])
  redis.call('HSET', KEYS[1], kind, string.format('%d', number), field, entry)
end
redis.call('SET', KEYS[2], ARGV[2], 'PX', WRITER_LIFETIME_MS)
return redis.status_reply('stored')
