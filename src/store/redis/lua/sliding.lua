-- The twin of limit/sliding.rs. A limit is {2, capacity, period}.

-- The live entries are the pairs from `first` to `last`, by the index of their times.
---@class Log
---@field entries number[]
---@field first integer
---@field last integer

local sliding = {} --[[@as Algorithm<Log>]]
local RESOLUTION = 64

-- Charges in the same slice of time share an entry.
---@param time number
---@param limit Limit
---@return number
local function slice(time, limit)
  return limit[2] <= RESOLUTION and time or floor(time / floor(limit[3] / RESOLUTION))
end

function sliding.open(limit, value, now)
  local entries = read_list(value)
  if not entries or #entries % 2 == 1 then
    return nil
  end
  local first, last, horizon, total = 1, #entries - 1, now - limit[3], 0
  while first <= last and entries[first] <= horizon do
    first = first + 2
  end
  for i = first, last, 2 do
    total = total + entries[i + 1]
  end
  return total, { entries = entries, first = first, last = last }
end

function sliding.charge(total, cost, log, limit, now)
  local entries, first, last = log.entries, log.first, log.last
  local capacity, at, amount = limit[2], now, 0
  if first <= last then
    at = math.max(now, entries[last])
    if slice(entries[last], limit) == slice(at, limit) then
      amount = entries[last + 1]
      total, last = total - amount, last - 2
    end
  end
  amount = math.min(amount + cost, capacity + 1)
  total, last = total + amount, last + 2
  entries[last], entries[last + 1] = at, amount
  while total - entries[first + 1] > capacity do
    total, first = total - entries[first + 1], first + 2
  end
  log.first, log.last = first, last
  return total
end

function sliding.give_back(total, amount, log)
  local entries, last, left = log.entries, log.last, amount
  while left > 0 do
    local taken = math.min(left, entries[last + 1])
    left, entries[last + 1] = left - taken, entries[last + 1] - taken
    if entries[last + 1] == 0 then
      last = last - 2
    end
  end
  log.last = last
  return total - amount
end

-- Takes up to `amount` off the entry at `index`, and returns what it took.
---@param log Log
---@param index integer
---@param amount number
---@return number
local function take_from_entry(log, index, amount)
  local entries = log.entries
  local taken = math.min(amount, entries[index + 1])
  entries[index + 1] = entries[index + 1] - taken
  if entries[index + 1] == 0 then
    remove_pair(entries, index)
    log.last = log.last - 2
  end
  return taken
end

function sliding.refund(total, cost, log, limit, _, charged)
  for i = log.first, log.last, 2 do
    if slice(log.entries[i], limit) == slice(charged, limit) then
      return total - take_from_entry(log, i, cost)
    end
  end
end

function sliding.write(key, _, log, limit, now)
  local entries, first, last = log.entries, log.first, log.last
  write_list(key, { unpack(entries, first, last + 1) }, first <= last and entries[last] + limit[3] or now)
end

