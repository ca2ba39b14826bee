-- Provides the kind of a `fixed` limit that has `starts`, and must match limit/kinds/anchored.rs and
-- limit/billing_cycle.rs.
--
-- A limit is {kind, capacity, plan, retention, lifetime after the latest window, period}. If windows start on a day,
-- these follow:
--   7, 8    the cycle's length in months and in days, of which one is 0
--   9       the anchor of a key that has named no day
--   10, 11  the first and last anchor that the request allows; the first is the greater if it names no day
--   12...   the zone's offset, and for each change the wall-clock time and the new offset. These are in seconds, and
--           each offset has a day added, so that it is positive
--
-- The stored value is the MessagePack list {anchor, count, limit, plan, start, end, ...}, with the newest window first.

---@class AnchoredState
---@field list number[]
---@field is_started boolean The list's first window is the open one.
---@field is_outdated boolean

local anchored = { refunds_without_usage = true } --[[@as LimitKind<AnchoredState>]]
local DAY_SECONDS = 86400

-- Returns the number of a month's first day. Years are taken to start in March, which puts the leap day last.
---@param month integer
---@return integer
local function first_day_of_month(month)
  local year, months_since_march = 1970 + floor((month - 2) / 12), (month - 2) % 12
  local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
  return 365 * year + leap_days + floor((153 * months_since_march + 2) / 5) - 719468
end

---@param day integer
---@return integer
local function month_of_day(day)
  local month = floor(day / 30.436875) + 1
  while first_day_of_month(month) > day do
    month = month - 1
  end
  return month
end

-- Returns the number of the day that lies `offset` days into a month, or of a short month's last day.
---@param month integer
---@param offset integer
---@return integer
local function day_in_month(month, offset)
  return math.min(first_day_of_month(month) + offset, first_day_of_month(month + 1) - 1)
end

---@param limit Limit
---@param wall_clock number
---@return number
local function zone_offset(limit, wall_clock)
  local index = 12
  while limit[index + 1] and limit[index + 1] <= wall_clock do
    index = index + 2
  end
  return limit[index] - DAY_SECONDS
end

-- Returns the start and end of the window that contains `now`, for a key whose latest window ended at `previous_end`.
---@param limit Limit
---@param anchor integer
---@param previous_end number?
---@param now number
---@return number, number
local function billing_window(limit, anchor, previous_end, now)
  local months, days = limit[7], limit[8]
  local function cycle_of_day(day)
    return floor(months > 0 and month_of_day(day) / months or day / days)
  end
  local function start_day(cycle)
    return months > 0 and day_in_month(cycle * months + floor(anchor / 31) % months, anchor % 31)
      or cycle * days + anchor % days
  end
  local function start_of(cycle)
    local midnight = start_day(cycle) * DAY_SECONDS
    return (midnight - zone_offset(limit, midnight)) * 1e6
  end

  if previous_end then
    local day = floor((previous_end / 1e6 + zone_offset(limit, now / 1e6) + DAY_SECONDS / 2) / DAY_SECONDS)
    local month = month_of_day(day)
    local earliest_end = months > 0 and day_in_month(month + months, day - first_day_of_month(month)) or day + days
    local cycle = cycle_of_day(earliest_end)
    local window_end = start_of(start_day(cycle) < earliest_end and cycle + 1 or cycle)
    if now < window_end then
      return previous_end, window_end
    end
  end
  local cycle = cycle_of_day(floor(now / 1e6 / DAY_SECONDS) + 1)
  while start_of(cycle) > now do
    cycle = cycle - 1
  end
  return start_of(cycle), start_of(cycle + 1)
end

---@param limit Limit
---@param stored integer?
---@return integer
local function anchor_after_request(limit, stored)
  local first, last = limit[10] or 0, limit[11] or 0
  if first > last then
    return stored or limit[9]
  end
  return stored and stored >= first and stored <= last and stored or first
end

function anchored.open(limit, value, now)
  local list = read_list(value)
  if not list or (#list > 0 and #list % 5 ~= 1) then
    return nil
  end
  local anchor, is_started = anchor_after_request(limit, list[1]), list[6] ~= nil and now < list[6]
  local is_outdated = is_started and (list[1] ~= anchor or list[3] ~= limit[2] or list[4] ~= limit[3])
  list[1] = anchor
  return is_started and list[2] or 0, { list = list, is_started = is_started, is_outdated = is_outdated }
end

function anchored.is_outdated(state)
  return state.is_outdated
end

function anchored.charge(used, cost, state, limit, now)
  if not state.is_started then
    local old, window_start, window_end = state.list, now, now + limit[6]
    if limit[7] then
      window_start, window_end = billing_window(limit, old[1], old[6], now)
    end
    local list = { old[1], 0, 0, 0, window_start, window_end }
    for first = 2, #old, 5 do
      for i = first, now < old[first + 4] + limit[4] and first + 4 or 0 do
        list[#list + 1] = old[i]
      end
    end
    state.list, state.is_started = list, true
  end
  return fixed.charge(used, cost)
end

function anchored.credit(used, amount)
  return used - amount
end

function anchored.refund(used, cost, state, _, _, charged_at)
  local list = state.list
  for first = 2, #list, 5 do
    if charged_at >= list[first + 3] and charged_at < list[first + 4] then
      if first == 2 and state.is_started then
        return math.max(used - cost, 0)
      end
      list[first] = math.max(list[first] - cost, 0)
      return used
    end
  end
end

function anchored.charge_ended_window(cost, state, spent_at)
  local list = state.list
  for first = state.is_started and 7 or 2, #list, 5 do
    if spent_at >= list[first + 3] and spent_at < list[first + 4] then
      list[first] = math.min(list[first] + cost, MAX_STORED_COUNT)
      return true
    end
  end
  return false
end

function anchored.write(key, used, state, limit)
  local list = state.list
  if state.is_started then
    list[2], list[3], list[4] = used, limit[2], limit[3]
  end
  write_list(key, list, list[6] + limit[5])
end

