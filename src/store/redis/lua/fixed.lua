-- The twin of limit/fixed.rs. A limit is {1, capacity, end of the window}.

local fixed = {} --[[@as Algorithm<Counter>]]
local COUNT_CEILING = 4e15

function fixed.open(limit, value)
  local count = 0
  if value then
    count = string.find(value, '^%d+$') and tonumber(value)
    if not count or count >= EXACT then
      return nil
    end
  end
  return { limit = limit, used = count, changed = false }
end

function fixed.charge(counter, cost)
  local count = counter.used + cost
  counter.used = count < COUNT_CEILING and count or COUNT_CEILING
end

function fixed.give_back(counter, amount)
  counter.used = counter.used - amount
end

function fixed.record(counter)
  local limit = counter.limit
  limit.expiry = limit.expiry or expiry(limit[3])
  return format('%d', counter.used), limit.expiry
end

