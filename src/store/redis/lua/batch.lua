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
-- Returns {time, verdicts, the values that the keys held}. The verdicts are a byte for each
-- decision: `+` passed, `-` did not, `t` was past its deadline, `!` met a malformed key; the last
-- two change nothing. There are no verdicts at all if the time is outside the windows.

local ALGORITHMS = { fixed, sliding, rate }
local DECIDE, DRY_RUN = 1, 3
-- The first two roles can refuse a request.
local CHARGE, ATTEMPT, OBSERVED_CHARGE, OBSERVED_ATTEMPT, GIVE_BACK = 1, 2, 3, 4, 5

local keys = KEYS
local timing, limits, limit_of, decisions = cmsgpack.unpack(ARGV[1])
local now = timing[1]
if now == 0 then
  local time = redis.call('TIME')
  now = time[1] * 1e6 + time[2]
end
if #keys == 0 or now < timing[2] or now >= timing[3] then
  return { now, '', {} }
end

local values, counters = redis.call('MGET', unpack(keys)), {}
for i = 1, #keys do
  local limit = limits[limit_of[i]]
  counters[i] = ALGORITHMS[limit[1]].open(limit, values[i], now) or false
end

-- The charges of one decision stand from `first` to `last`.
---@param mode integer
---@param first integer
---@param last integer
---@return string verdict
local function decide(mode, first, last)
  local passed = mode == DECIDE
  for i = first, last, 3 do
    local counter = counters[decisions[i]]
    if not counter then
      return '!'
    elseif decisions[i + 2] <= ATTEMPT and counter.used + decisions[i + 1] > counter.limit[2] then
      passed = false
    end
  end
  if mode == DRY_RUN then
    return '-'
  end

  for i = first, last, 3 do
    local counter, cost, role = counters[decisions[i]], decisions[i + 1], decisions[i + 2]
    local limit, change = counter.limit, 'charge'
    local due = role == ATTEMPT or role == OBSERVED_ATTEMPT
    if role == CHARGE or role == OBSERVED_CHARGE then
      due = passed and counter.used + cost <= limit[2]
    elseif role == GIVE_BACK then
      due, cost, change = passed, math.min(cost, counter.used), 'give_back'
    end
    if due and cost > 0 then
      ALGORITHMS[limit[1]][change](counter, cost, now)
      counter.changed = true
    end
  end
  return passed and '+' or '-'
end

local verdicts, at, length = {}, 1, #decisions
while at <= length do
  local last = at + 3 * decisions[at + 2]
  verdicts[#verdicts + 1] = now > decisions[at] and 't' or decide(decisions[at + 1], at + 3, last)
  at = last + 3
end

for i = 1, #keys do
  local counter = counters[i]
  if counter and counter.changed then
    local value, expires = ALGORITHMS[counter.limit[1]].record(counter, now)
    redis.call('SET', keys[i], value, 'PXAT', expires)
  end
end
return { now, table.concat(verdicts), values }
