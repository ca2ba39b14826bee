-- Provides the `sliding` kind of limit, and must match limit/kinds/sliding.rs. A limit is {kind, capacity, period}.
-- The stored value is the MessagePack list {time, amount, ...}. A counter's state is that list without expired entries.

local sliding = {} --[[@as LimitKind<number[]>]]

local BUCKETS_PER_PERIOD = 64

-- Returns whether charges made at these two times share a log entry.
---@param time number
---@param other_time number
---@param limit Limit
---@return boolean
local function in_same_bucket(time, other_time, limit)
  local width = (limit[3] - limit[3] % BUCKETS_PER_PERIOD) / BUCKETS_PER_PERIOD
  return time == other_time
    or (limit[2] > BUCKETS_PER_PERIOD and time - time % width == other_time - other_time % width)
end

-- Subtracts up to `amount` from the log entry at `index`, and returns how much was subtracted.
---@param log number[]
---@param index integer
---@param amount number
---@return number
local function subtract_from_entry(log, index, amount)
  local taken = math.min(amount, log[index + 1])
  log[index + 1] = log[index + 1] - taken
  if log[index + 1] == 0 then
    remove_pair(log, index)
  end
  return taken
end

-- Returns what `open` returns, for a list that has been decoded.
---@param log number[]?
---@param expired_until number
---@return number? total
---@return number[]? unexpired
---@return number? latest
local function open_log(log, expired_until)
  if not log or #log % 2 == 1 then
    return nil
  end
  local first, length, total = 1, #log, 0
  while first < length and log[first] <= expired_until do
    first = first + 2
  end
  for i = first + 1, length, 2 do
    total = total + log[i]
  end
  return total, first == 1 and log or { unpack(log, first) }, log[length - 1]
end

function sliding.open(limit, value, now)
  return open_log(read_list(value), now - limit[3])
end

function sliding.charge(total, cost, log, limit, now)
  local ceiling, last, at, amount = limit[2], #log - 1, now, cost
  if ceiling > BUCKETS_PER_PERIOD and ceiling < UNLIMITED_AMOUNT then
    ceiling = UNLIMITED_AMOUNT
  end
  if last > 0 and log[last] > now then
    at = log[last]
  end
  if last > 0 and in_same_bucket(log[last], at, limit) then
    total, amount = total - log[last + 1], amount + log[last + 1]
  else
    last = last + 2
  end
  amount = amount > ceiling and ceiling + 1 or amount
  log[last] = at
  log[last + 1], total = amount, total + amount
  while total - log[2] > ceiling do
    total = total - log[2]
    remove_pair(log, 1)
  end
  return total
end

function sliding.credit(total, amount, log)
  local remaining = amount
  while remaining > 0 do
    remaining = remaining - subtract_from_entry(log, #log - 1, remaining)
  end
  return total - amount
end

function sliding.refund(total, cost, log, limit, _, charged_at)
  for i = 1, #log, 2 do
    if in_same_bucket(log[i], charged_at, limit) then
      return total - subtract_from_entry(log, i, cost)
    end
  end
end

function sliding.write(key, _, log, limit, now, previous_latest)
  write_log(key, log, limit[3], log[#log - 1], previous_latest, now)
end

