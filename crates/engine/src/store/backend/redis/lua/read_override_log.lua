-- Reads the changes to a list of overrides that follow the caller's position. change_overrides.lua writes the log.
--
-- KEYS  the hash with the list's `version`; the log.
-- ARGV  the deadline, which is not used; the caller's sequence number and version; the log's capacity; the most changes
--       to return.
--
-- The reply is {sequence number, version, 1 if more changes follow, {id, text, …}}. If the log does not lead from the
-- caller's position to the present, the position is the present one and the last element is nil.

local current_version = redis.call('HGET', KEYS[1], 'version') or ''
local latest = tonumber(redis.call('HGET', KEYS[2], 'latest')) or 0
local sequence, version, capacity, changes = ARGV[2] + 0, ARGV[3], ARGV[4] + 0, {}
local gap = { latest, current_version, 0, false }

if sequence > latest or latest - sequence > capacity then
  return gap
end
local last = math.min(latest, sequence + ARGV[5])
for number = sequence + 1, last do
  local packed = redis.call('HGET', KEYS[2], number % capacity)
  local entry = packed and cmsgpack.unpack(packed)
  if not entry or entry[1] ~= version then
    return gap
  end
  version = entry[2]
  changes[#changes + 1] = entry[3]
  changes[#changes + 1] = entry[4]
end
if last == latest and version ~= current_version then
  return gap
end
return { last, version, last < latest and 1 or 0, changes }
