-- Provides the `conversion` kind of limit, and must match limit/kinds/conversion.rs. It needs sliding.lua before it.
-- A limit is {kind, capacity, period}. The stored value is a log as in sliding.lua, in millionths of a send. It holds
-- outstanding sends or, if ROOM_MARKER follows it, earned room.

---@class ConversionState
---@field log number[]
---@field total number
---@field holds_room boolean
---@field uncapped Limit The log is kept as a `sliding` limit with these numbers would keep it.

local conversion = { refunds_without_usage = true } --[[@as LimitKind<ConversionState>]]

---@param state ConversionState
---@return number
local function outstanding_sends(state)
  return state.holds_room and 0 or math.ceil(state.total / UNITS_PER_SEND)
end

-- Sets `units` of room, or else of sends, against what the log holds, and logs the rest. Returns the new usage.
---@param state ConversionState
---@param units number
---@param is_room boolean
---@param at number
---@return number
local function add_units(state, units, is_room, at)
  local cancelled = is_room == state.holds_room and 0 or math.min(units, state.total)
  state.total = sliding.credit(state.total, cancelled, state.log)
  if units > cancelled then
    state.holds_room = is_room
    state.total = sliding.charge(state.total, units - cancelled, state.log, state.uncapped, at)
  end
  return outstanding_sends(state)
end

function conversion.open(limit, value, now)
  local stored = read_list(value)
  local holds_room = stored ~= nil and #stored % 2 == 1 and stored[#stored] == ROOM_MARKER
  if stored and holds_room then
    stored[#stored] = nil
  end
  local total, log, latest = open_log(stored, now - limit[3])
  if not total or not log then
    return nil
  end
  local uncapped = { sliding, MAX_SENDS * UNITS_PER_SEND, limit[3] }
  local state = { log = log, total = total, holds_room = holds_room, uncapped = uncapped }
  return outstanding_sends(state), state, latest
end

function conversion.added_usage(cost, state)
  return state.holds_room and math.max(cost - floor(state.total / UNITS_PER_SEND), 0) or cost
end

function conversion.charge(_, cost, state, _, now)
  return add_units(state, math.min(cost, MAX_SENDS) * UNITS_PER_SEND, false, now)
end

function conversion.earn(amount, state, now)
  return add_units(state, amount, true, now)
end

function conversion.credit(_, amount, state)
  state.total = sliding.credit(state.total, math.min(amount * UNITS_PER_SEND, state.total), state.log)
  return outstanding_sends(state)
end

function conversion.refund(_, cost, state, limit, now, charged_at)
  if charged_at + limit[3] <= now then
    return nil
  end
  local log, units, before = state.log, math.min(cost, MAX_SENDS) * UNITS_PER_SEND, state.total
  if not state.holds_room then
    state.total = sliding.refund(before, units, log, state.uncapped, now, charged_at) or before
  end
  return add_units(state, units - (before - state.total), true, state.holds_room and log[#log - 1] or charged_at)
end

function conversion.write(key, _, state, limit, now, previous_latest)
  local log = state.log
  local latest = log[#log - 1]
  if latest and state.holds_room then
    log[#log + 1] = ROOM_MARKER
  end
  write_log(key, log, limit[3], latest, previous_latest, now)
end

