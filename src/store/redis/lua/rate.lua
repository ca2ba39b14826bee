-- The twin of limit/rate.rs. A limit is {3, capacity, period, units per period}.
-- A counter's state is its stored list, {debt, progress, since}.

local rate = {} --[[@as Algorithm<number[]>]]

function rate.give_back(debt, amount, state)
  if amount < debt then
    return debt - amount
  end
  state[2] = 0
  return 0
end

function rate.open(limit, value, now)
  local state = read_list(value)
  if state and #state == 0 then
    return 0, { 0, 0, now }
  elseif state and #state == 3 then
    local since = math.max(state[3], now)
    local drained, progress = mul_div(since - state[3], limit[4], state[2], limit[3])
    state[2], state[3] = progress, since
    return rate.give_back(math.min(state[1], limit[2] + limit[4]), drained, state), state
  end
end

function rate.charge(debt, cost, _, limit)
  return math.min(debt + cost, limit[2] + limit[4])
end

function rate.refund(debt, cost, state, limit, _, charged)
  if mul_div(math.max(state[3] - charged, 0), limit[4], 0, limit[3]) < limit[2] then
    return rate.give_back(debt, cost, state)
  end
end

function rate.write(key, debt, state, limit)
  local period, units, drains_in = limit[3], limit[4], 0
  if debt > 0 then
    -- (debt * period - progress) / units, rounded up, with no term below zero.
    drains_in = mul_div(debt - 1, period, period - state[2] + units - 1, units)
  end
  state[1] = debt
  write_list(key, state, state[3] + drains_in)
end

