-- Reads some of the history's entries of one kind, newest first.
--
-- KEYS[1]  the history, as in append_entries.lua.
-- ARGV[1]  the deadline, which is ignored.
-- ARGV[2]  the kind.
-- ARGV[3]  the highest number to read.
-- ARGV[4]  how many entries to read at most.
--
-- The reply has {number, time, JSON} for each entry.

local kind, entries = ARGV[2], {}
local first = math.min((redis.call('HGET', KEYS[1], kind) or 0) + 0, ARGV[3] + 0)
for number = first, first - ARGV[4] + 1, -1 do
  local entry = redis.call('HGET', KEYS[1], string.format('%s:%d', kind, number))
  if not entry then
    break
  end
  local time, json = string.match(entry, '^(%d+) (.*)$')
  entries[#entries + 1] = { number, time, json }
end
return entries
