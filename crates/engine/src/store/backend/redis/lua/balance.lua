-- Provides the `balance` kind of limit, and must match limit/kinds/balance.rs.
-- A limit is {kind, starting amount, plan}.
-- The stored value is the MessagePack list {spent, starting amount, plan, added, time of the latest top-up}.

---@class BalanceState
---@field start number
---@field added number
---@field topped_up_at number
---@field is_stored boolean
---@field is_outdated boolean

local balance = { refunds_without_usage = true } --[[@as LimitKind<BalanceState>]]
local MAX_ADDED = 2e15

function balance.open(limit, value)
  local list = read_list(value)
  if list and #list == 0 then
    return 0, { start = limit[2], added = 0, topped_up_at = 0, is_stored = false, is_outdated = false }
  elseif list and #list == 5 then
    local higher = math.max(list[2], limit[2])
    local start = higher >= UNLIMITED_AMOUNT and limit[2] or list[3] == limit[3] and list[2] or higher
    local is_outdated = list[2] ~= start or list[3] ~= limit[3]
    return list[1],
      { start = start, added = list[4], topped_up_at = list[5], is_stored = true, is_outdated = is_outdated }
  end
end

function balance.capacity(state)
  return state.start + state.added
end

function balance.is_outdated(state)
  return state.is_outdated
end

function balance.charge(spent, cost, state)
  state.is_stored = true
  return math.min(spent + cost, MAX_STORED_COUNT)
end

function balance.credit(spent, amount, state)
  local cancelled = math.min(amount, spent)
  state.added, state.is_stored = math.min(state.added + (amount - cancelled), MAX_ADDED), true
  return spent - cancelled
end

function balance.refund(spent, cost, state)
  return balance.credit(spent, cost, state)
end

function balance.earn(amount, state, now, spent)
  amount, state.added, state.topped_up_at = amount + state.added, 0, now
  return balance.credit(spent, amount, state)
end

function balance.forget(state, limit)
  local was_stored = state.is_stored
  state.start, state.added, state.topped_up_at, state.is_stored, state.is_outdated = limit[2], 0, 0, false, false
  return was_stored
end

function balance.write(key, spent, state, limit, now)
  if state.is_stored then
    call('SET', key, cmsgpack.pack({ spent, state.start, limit[3], state.added, state.topped_up_at }))
  else
    write_list(key, {}, now)
  end
end

