-- The twin of limit/distinct.rs. A limit is {4, capacity, period}.
-- A counter's state is its stored list, {time, value, time, value, ...}; a cost is a value.

local distinct = {} --[[@as Algorithm<number[]>]]

---@param log number[]
---@param value number
---@return integer? index Of the entry's time.
local function position(log, value)
  for i = 2, #log, 2 do
    if log[i] == value then
      return i - 1
    end
  end
end

function distinct.open(limit, value, now)
  local log = read_list(value)
  if not log or #log % 2 == 1 then
    return nil
  end
  local first = math.max(1, #log - 2 * limit[2] - 1)
  while first < #log and log[first] <= now - limit[3] do
    first = first + 2
  end
  return (#log - first + 1) / 2, first == 1 and log or { unpack(log, first) }
end

function distinct.needs(value, log)
  return position(log, value) and 0 or 1
end

function distinct.charge(count, value, log, limit, now)
  local at = math.max(now, log[#log - 1] or now)
  local leaving = position(log, value) or (count > limit[2] and 1)
  if leaving then
    remove_pair(log, leaving)
  end
  table.insert(log, at)
  table.insert(log, value)
  return #log / 2
end

function distinct.give_back(count, amount, log)
  for i = 2 * count, 2 * (count - amount) + 1, -1 do
    log[i] = nil
  end
  return count - amount
end

function distinct.refund(count, value, log, _, _, charged)
  local index = position(log, value)
  if index and log[index] == charged then
    remove_pair(log, index)
    return count - 1
  end
end

function distinct.write(key, _, log, limit, now)
  write_list(key, log, #log > 0 and log[#log - 1] + limit[3] or now)
end

