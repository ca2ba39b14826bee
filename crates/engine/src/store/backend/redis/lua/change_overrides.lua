-- Atomically sets and removes entries of a list of overrides, and logs each change.
--
-- KEYS  the hash with the list's `version`; the log; then the bucket of each change.
-- ARGV  the deadline; the list's new version; the log's capacity; then for each change its id, its new text or an empty
--       string to remove it, and the text that it must have now or an empty string for any.
--
-- The log is a hash. `latest` is the sequence number of its last change, and the field `sequence % capacity` holds the
-- MessagePack list {version before, version after, id, text}.
--
-- The reply is nil if the deadline has passed, because the operator has then been told that nothing changed. Otherwise
-- it is {1 if every entry had its expected text, the latest sequence number, each entry's previous text}.

if redis_time() > ARGV[1] + 0 then
  return false
end
local version = redis.call('HGET', KEYS[1], 'version') or ''
local latest = tonumber(redis.call('HGET', KEYS[2], 'latest')) or 0

local previous_texts, effective = {}, {}
for change = 1, #KEYS - 2 do
  local bucket, id, text, expected = KEYS[change + 2], unpack(ARGV, change * 3 + 1, change * 3 + 3)
  previous_texts[change] = redis.call('HGET', bucket, id)
  if expected ~= '' and expected ~= previous_texts[change] then
    return { 0, latest, {} }
  elseif text ~= (previous_texts[change] or '') then
    effective[#effective + 1] = { bucket, id, text }
  end
end

if #effective > 0 then
  -- A script does not roll back. The version is written first and `latest` last, so that readers see a script that
  -- failed in between as a gap in the log.
  redis.call('HSET', KEYS[1], 'version', ARGV[2])
  for _, change in ipairs(effective) do
    local bucket, id, text = unpack(change)
    if text == '' then
      redis.call('HDEL', bucket, id)
    else
      redis.call('HSET', bucket, id, text)
    end
    latest = latest + 1
    redis.call('HSET', KEYS[2], latest % ARGV[3], cmsgpack.pack({ version, ARGV[2], id, text }))
    version = ARGV[2]
  end
  redis.call('HSET', KEYS[2], 'latest', latest)
end
return { 1, latest, previous_texts }
