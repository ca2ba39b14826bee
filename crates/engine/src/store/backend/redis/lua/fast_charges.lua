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
-- This is MessagePack's marker of a list of three, as a number and as a string.
local LIST_OF_THREE, LIST_OF_THREE_TEXT = 0x93, '\147'
-- `unpack_limit` returns this in place of the next offset when it has read the last byte.
local END_OF_VALUE = -1

-- The last limit is that of bans and captcha passes, which have no fast charge.
local has_only_fixed_windows = true
for i = 1, #limits - 1 do
  has_only_fixed_windows = has_only_fixed_windows and limits[i][1] == 1
end

-- For each plan, this caches a pattern that captures the count from an integer that has both.
local packed_count_patterns = {}

-- A value that already records this limit keeps its expiry, which halves the cost of the write. A reload that lengthens
-- `retain` extends the expiries itself.
function fast_charge.fixed(limit, value, cost)
  local plan = limit[6]
  if plan and value and limit[5] == limit[3] then
    packed_count_patterns[plan] = packed_count_patterns[plan] or format('^%d(%%d+)$', PACKED_COUNT_LIMIT + plan)
    local count = #value == 19 and string.match(value, packed_count_patterns[plan])
    count = count and count + cost
    if count and count <= limit[2] and count < PACKED_COUNT_LIMIT then
      return cost == 1 and '1' or format('%d', cost), INCREMENT
    end
  elseif plan and value and string.byte(value) == LIST_OF_THREE then
    local offset, count, amount, stored_plan = cmsgpack.unpack_limit(value, 3, 1)
    if offset == END_OF_VALUE and amount == limit[2] and stored_plan == plan and count >= 0 and count % 1 == 0 then
      count = count + cost
      return count <= amount and LIST_OF_THREE_TEXT .. cmsgpack.pack(count, amount, plan) or nil, KEEP_EXPIRY
    end
  end
  local used, stored = fixed.open(limit, value)
  if used + cost > limit[2] then
    return
  elseif plan then
    return pack_with_plan(used + cost, limit), expiry_argument(limit[5])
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

