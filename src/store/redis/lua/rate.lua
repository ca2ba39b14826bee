-- The twin of limit/rate.rs. A limit is {3, capacity, period, units per period}.

---@class Bucket: Counter
---@field progress number
---@field since number

local rate = {} --[[@as Algorithm<Bucket>]]

function rate.give_back(counter, amount)
  if amount < counter.used then
    counter.used = counter.used - amount
  else
    counter.used, counter.progress = 0, 0
  end
end

function rate.open(limit, value, now)
  local counter = { limit = limit, used = 0, changed = false, progress = 0, since = now }
  -- An empty list is a new counter, as no value is.
  if value and value ~= EMPTY_LIST then
    local state = read_list(value)
    if not state or #state ~= 3 then
      return nil
    end
    local drained
    counter.used, counter.since = math.min(state[1], limit[2] + limit[4]), math.max(state[3], now)
    drained, counter.progress = mul_div(counter.since - state[3], limit[4], state[2], limit[3])
    rate.give_back(counter, drained)
  end
  return counter
end

function rate.charge(counter, cost)
  local limit = counter.limit
  counter.used = math.min(counter.used + cost, limit[2] + limit[4])
end

function rate.record(counter)
  local debt, period, units, drains_in = counter.used, counter.limit[3], counter.limit[4], 0
  if debt > 0 then
    -- (debt * period - progress) / units, rounded up, with no term below zero.
    drains_in = mul_div(debt - 1, period, period - counter.progress + units - 1, units)
  end
  return cmsgpack.pack({ debt, counter.progress, counter.since }), expiry(counter.since + drains_in)
end

