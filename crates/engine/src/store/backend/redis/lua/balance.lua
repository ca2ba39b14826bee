-- Provides the `balance` kind of limit, and must match limit/kinds/balance.rs.
-- A limit is {kind, starting amount, plan}.
-- The stored value is the MessagePack list {spent, starting amount, plan, held, time of the latest top-up}.

---@class BalanceState
---@field start number
---@field held number
---@field topped_up_at number
---@field is_stored boolean
---@field is_outdated boolean

local balance = { refunds_without_usage = true } --[[@as LimitKind<BalanceState>]]
local MAX_HELD = 2e15

function balance.open(limit, value)
  local list = read_list(value)
  if list and #list == 0 then
    local held = limit[2] % UNLIMITED_AMOUNT
    return 0, { start = limit[2], held = held, topped_up_at = 0, is_stored = false, is_outdated = false }
  elseif list and #list == 5 then
    local given = list[2] % UNLIMITED_AMOUNT
    local start = limit[2] >= UNLIMITED_AMOUNT and UNLIMITED_AMOUNT + given
      or list[3] == limit[3] and list[2] < UNLIMITED_AMOUNT and given
      or math.max(given, limit[2])
    local held = math.min(list[4] + (start % UNLIMITED_AMOUNT - given), MAX_HELD)
    local is_outdated = list[2] ~= start or list[3] ~= limit[3]
    return list[1], { start = start, held = held, topped_up_at = list[5], is_stored = true, is_outdated = is_outdated }
  end
end

function balance.capacity(state)
  return state.start - state.start % UNLIMITED_AMOUNT + state.held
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
  state.held, state.is_stored = math.min(state.held + (amount - cancelled), MAX_HELD), true
  return spent - cancelled
end

function balance.refund(spent, cost, state)
  return balance.credit(spent, cost, state)
end

function balance.earn(amount, state, now, spent)
  amount, state.held, state.topped_up_at = amount + state.held, 0, now
  return balance.credit(spent, amount, state)
end

function balance.forget(state, limit)
  local was_stored = state.is_stored
  state.start, state.held, state.topped_up_at = limit[2], limit[2] % UNLIMITED_AMOUNT, 0
  state.is_stored, state.is_outdated = false, false
  return was_stored
end

function balance.write(key, spent, state, limit, now)
  if state.is_stored then
    call('SET', key, cmsgpack.pack({ spent, state.start, limit[3], state.held, state.topped_up_at }))
  else
    write_list(key, {}, now)
  end
end

