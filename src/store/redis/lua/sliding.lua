-- The twin of limit/sliding.rs. A limit is {2, capacity, period}.
-- The live entries of a counter's log are the pairs from `first` to `last`, by their times' index.

---@class Log: Counter
---@field log number[]
---@field first integer
---@field last integer

local sliding = {} --[[@as Algorithm<Log>]]
local RESOLUTION = 64

function sliding.open(limit, value, now)
  local log = read_list(value or EMPTY_LIST)
  if not log or #log % 2 == 1 then
    return nil
  end
  local first, last, horizon, total = 1, #log - 1, now - limit[3], 0
  while first <= last and log[first] <= horizon do
    first = first + 2
  end
  for i = first, last, 2 do
    total = total + log[i + 1]
  end
  return { limit = limit, used = total, changed = false, log = log, first = first, last = last }
end

function sliding.charge(counter, cost, now)
  local log, first, last, total = counter.log, counter.first, counter.last, counter.used
  local capacity, at, amount = counter.limit[2], now, 0
  if first <= last then
    local slice = capacity <= RESOLUTION and 1 or counter.limit[3] / RESOLUTION
    at = math.max(now, log[last])
    if floor(log[last] / slice) == floor(at / slice) then
      amount = log[last + 1]
      total, last = total - amount, last - 2
    end
  end
  amount = math.min(amount + cost, capacity + 1)
  total, last = total + amount, last + 2
  log[last], log[last + 1] = at, amount
  while total - log[first + 1] > capacity do
    total, first = total - log[first + 1], first + 2
  end
  counter.first, counter.last, counter.used = first, last, total
end

function sliding.give_back(counter, amount)
  local log, last = counter.log, counter.last
  counter.used = counter.used - amount
  while amount > 0 do
    local taken = math.min(amount, log[last + 1])
    amount, log[last + 1] = amount - taken, log[last + 1] - taken
    if log[last + 1] == 0 then
      last = last - 2
    end
  end
  counter.last = last
end

function sliding.record(counter, now)
  local log, first, last = counter.log, counter.first, counter.last
  local ends = first <= last and log[last] + counter.limit[3] or now
  return cmsgpack.pack({ unpack(log, first, last + 1) }), expiry(ends)
end

