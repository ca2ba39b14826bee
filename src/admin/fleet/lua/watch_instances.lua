-- Asks all instances to publish their details for a while, and returns the list of instances.
--
-- KEYS[1]  the list, which publish_summary.lua describes.
-- KEYS[2]  the flag that somebody is watching.
-- ARGV[1]  the deadline, which is ignored because a late call does no harm.
-- ARGV[2]  the flag's lifetime in milliseconds.
--
-- The reply is the list.

redis.call('SET', KEYS[2], '', 'PX', ARGV[2])
return redis.call('MGET', KEYS[1])[1] or ''
