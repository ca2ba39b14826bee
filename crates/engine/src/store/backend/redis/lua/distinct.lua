-- Provides the `distinct` kind of limit, and must match limit/kinds/distinct.rs. A limit is {kind, capacity, period}.
-- The stored value is the MessagePack list {time, value, uses, ...}. A counter's state is that list without expired
-- entries. A charge's cost is the fingerprint of its value.

local distinct = {} --[[@as LimitKind<number[]>]]

-- Returns the index at which the entry for `value` begins, or nil if the log has no such entry.
---@param log number[]
---@param value number
---@return integer?
local function find_entry(log, value)
  for i = 2, #log, 3 do
    if log[i] == value then
      return i - 1
    end
  end
end

---@param log number[]
---@param index integer
---@return number uses
local function remove_entry(log, index)
  remove_pair(log, index)
  return table.remove(log, index)
end

function distinct.open(limit, value, now)
  local log = read_list(value)
  if not log or #log % 3 ~= 0 then
    return nil
  end
  local first = math.max(1, #log - 3 * math.min(limit[2], MAX_DISTINCT_VALUES) - 2)
  while first < #log and log[first] <= now - limit[3] do
    first = first + 3
  end
  return (#log - first + 1) / 3, first == 1 and log or { unpack(log, first) }, log[#log - 2]
end

function distinct.added_usage(value, log)
  return find_entry(log, value) and 0 or 1
end

function distinct.charge(count, value, log, limit, now)
  local at, index = math.max(now, log[#log - 2] or now), find_entry(log, value)
  if index and index == #log - 2 then
    log[index], log[index + 2] = at, log[index + 2] + 1
    return count
  end
  local earlier_uses = index and remove_entry(log, index) or 0
  if not index and count > math.min(limit[2], MAX_DISTINCT_VALUES) then
    remove_entry(log, 1)
  end
  local length = #log
  log[length + 1] = at
  log[length + 2] = value
  log[length + 3] = earlier_uses + 1
  return #log / 3
end

function distinct.credit(count, amount, log)
  for i = 3 * count, 3 * (count - amount) + 1, -1 do
    log[i] = nil
  end
  return count - amount
end

function distinct.refund(_, value, log, limit, now, charged_at)
  local index = now < charged_at + limit[3] and find_entry(log, value)
  if not index then
    return nil
  elseif log[index + 2] > 1 then
    log[index + 2] = log[index + 2] - 1
  else
    remove_entry(log, index)
  end
  return #log / 3
end

function distinct.write(key, _, log, limit, now, previous_latest)
  write_log(key, log, limit[3], log[#log - 2], previous_latest, now)
end

