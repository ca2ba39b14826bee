-- Provides a quick way to add a cost to a stored counter, for the usual case: the value is well formed and the cost
-- fits. It needs `now` before it. A function here must store what its kind's `open`, `charge` and `write` would store.
-- A kind works without such a function, only more slowly.
--
-- Each function returns the value to store and how to store it: a PXAT argument, KEEP_EXPIRY, INCREMENT, or the byte
-- offset at which it overwrites the stored value. In any other case than the usual one it returns nothing or raises an
-- error. It never writes.

---@type table<string, fun(limit: Limit, value: string|false, cost: number): string?, string|boolean|integer?>
local fast_charge = {}
local KEEP_EXPIRY, INCREMENT = false, true

-- The last limit is that of bans and captcha passes, which have no fast charge.
local has_only_fixed_windows = true
for i = 1, #limits - 1 do
  has_only_fixed_windows = has_only_fixed_windows and limits[i][1] == 1
end

function fast_charge.fixed(limit, value, cost)
  local used, stored = fixed.open(limit, value)
  if used + cost > limit[2] then
    return
  elseif limit[6] then
    return cmsgpack.pack({ used + cost, limit[2], limit[6] }), expiry_argument(limit[5])
  elseif stored == used then
    return cost == 1 and '1' or format('%d', cost), INCREMENT
  end
  return used + cost == 1 and '1' or format('%d', used + cost), expiry_argument(limit[3])
end

-- Stores what a function of `fast_charge` returned.
---@param key string
---@param value string
---@param how string|boolean|integer
local function write_fast_charge(key, value, how)
  if how == KEEP_EXPIRY then
    call('SET', key, value, 'KEEPTTL')
  elseif how == INCREMENT and value == '1' then
    call('INCR', key)
  elseif how == INCREMENT then
    call('INCRBY', key, value)
  elseif type(how) == 'string' then
    call('SET', key, value, 'PXAT', how)
  else
    call('SETRANGE', key, format('%d', how), value)
  end
end

