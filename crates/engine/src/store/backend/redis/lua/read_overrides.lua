-- Reads whole buckets of a list of overrides, until it has enough entries for a page.
--
-- KEYS  the buckets, in order.
-- ARGV  the deadline, which is not used; the number of entries that fills a page.
--
-- The reply has a list {id, text, …} for each bucket that was read.

local buckets, entries = {}, 0
for index, key in ipairs(KEYS) do
  buckets[index] = redis.call('HGETALL', key)
  entries = entries + #buckets[index] / 2
  if entries >= ARGV[2] + 0 then
    break
  end
end
return buckets
