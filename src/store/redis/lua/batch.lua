-- Decides a batch of requests in order; the twin of store/transaction.rs.
-- Each key is read once and written at most once, after everything is decided.
--
-- KEYS     every counter of the batch, once.
-- ARGV[1]  four MessagePack lists. Times are microseconds since the epoch.
--   timing     {time to use or 0 for Redis's own, start and end of the windows that the keys name}
--   limits     a list for each limit: its algorithm's number, its capacity, then its own numbers
--   limit_of   for each key, the index of its limit
--   decisions  for each: deadline, mode, number of charges; then for each charge: key, cost, role
--
-- Returns, in MessagePack, its time, the verdicts, and the values that the keys held. The verdicts
-- are a byte for each decision: `+` passed, `-` did not, `t` was past its deadline, `!` met a
-- malformed key; the last two change nothing. There are none if the time is outside the windows.

local ALGORITHMS = { fixed, sliding, rate }
local DECIDE, DRY_RUN = 1, 3
-- The first two roles can refuse a request.
local CHARGE, ATTEMPT, OBSERVED_CHARGE, GIVE_BACK = 1, 2, 3, 5

local keys = KEYS
local timing, limits, limit_of, decisions = cmsgpack.unpack(ARGV[1])
local now = timing[1]
if now == 0 then
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
end
if #keys == 0 or now < timing[2] or now >= timing[3] then
  return cmsgpack.pack(now, '', {})
end

local values = call('MGET', unpack(keys))
-- Copying a list makes one of the right size in a single step.
local used, states, changed = { unpack(values) }, { unpack(values) }, { unpack(values) }
for key = 1, #keys do
  local limit = limits[limit_of[key]]
  limit_of[key], changed[key] = limit, false
  used[key], states[key] = ALGORITHMS[limit[1]].open(limit, values[key], now)
end

-- The charges of one decision stand from `first` to `last`.
---@param mode integer
---@param first integer
---@param last integer
---@return string verdict
local function decide(mode, first, last)
  local passed = mode == DECIDE
  for i = first, last, 3 do
    local key = decisions[i]
    if not used[key] then
      return '!'
    elseif decisions[i + 2] <= ATTEMPT and used[key] + decisions[i + 1] > limit_of[key][2] then
      passed = false
    end
  end
  if mode == DRY_RUN then
    return '-'
  end

  for i = first, last, 3 do
    local key, cost, role = decisions[i], decisions[i + 1], decisions[i + 2]
    local limit, change, due = limit_of[key], 'charge', true
    if role == CHARGE or role == OBSERVED_CHARGE then
      due = passed and used[key] + cost <= limit[2]
    elseif role == GIVE_BACK then
      due, cost, change = passed, math.min(cost, used[key]), 'give_back'
    end
    if due and cost > 0 then
      used[key], changed[key] = ALGORITHMS[limit[1]][change](used[key], cost, states[key], limit, now), true
    end
  end
  return passed and '+' or '-'
end

local verdicts, count, at, length = {}, 0, 1, #decisions
while at <= length do
  local last = at + 3 * decisions[at + 2]
  count = count + 1
  verdicts[count] = now > decisions[at] and 't' or decide(decisions[at + 1], at + 3, last)
  at = last + 3
end

for key = 1, #keys do
  if changed[key] then
    local limit = limit_of[key]
    ALGORITHMS[limit[1]].write(keys[key], used[key], states[key], limit, now)
  end
end
return cmsgpack.pack(now, table.concat(verdicts), values)
