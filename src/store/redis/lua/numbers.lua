-- Exact arithmetic and stored state. The files of this folder are joined into one script.
--
-- Lua's numbers are doubles, exact for whole numbers below 2^53. `tostring` and `..` keep only
-- 14 digits, so numbers become text through `%d` alone.

---@class Limit Its algorithm's number, its capacity, then that algorithm's own numbers.
---@field [integer] number
---@field expiry string?

-- A counter is its use and, beside it, whatever else its algorithm needs. They are kept apart so
-- that a fixed window costs no table: making one takes longer than all of its arithmetic.
---@class Algorithm<S>
---@field open fun(limit: Limit, value: string|false, now: number): number?, S? Nil if the value is malformed.
---@field needs fun(cost: number, state: S): number Only where that is not the cost.
---@field charge fun(used: number, cost: number, state: S, limit: Limit, now: number): number
---@field give_back fun(used: number, amount: number, state: S): number
---@field refund fun(used: number, cost: number, state: S, limit: Limit, now: number, charged: number): number?
---@field write fun(key: string, used: number, state: S, limit: Limit, now: number)

local call, find, floor, format = redis.call, string.find, math.floor, string.format
local EXACT = 2 ^ 53
local NEVER = EXACT - 1
local EMPTY_LIST = '\144'

-- The quotient and remainder of (a * b + c) / d, where the product may be too large to hold.
-- A quotient past 2^53 is approximate, but no smaller than that.
---@param a number
---@param b number
---@param c number
---@param d number
---@return number, number
local function mul_div(a, b, c, d)
  local sum = a * b + c
  if sum < EXACT / 2 then
    local quotient = floor(sum / d)
    return quotient, sum - quotient * d
  end
  -- Long multiplication, bit by bit, on pairs of quotient and remainder.
  local remainder, step_remainder = math.fmod(c, d), math.fmod(b, d)
  local quotient, step_quotient = (c - remainder) / d, (b - step_remainder) / d
  while a > 0 do
    if a % 2 == 1 then
      quotient, remainder = quotient + step_quotient, remainder + step_remainder
      if remainder >= d then
        quotient, remainder = quotient + 1, remainder - d
      end
    end
    a, step_quotient, step_remainder = floor(a / 2), step_quotient * 2, step_remainder * 2
    if step_remainder >= d then
      step_quotient, step_remainder = step_quotient + 1, step_remainder - d
    end
  end
  return quotient, remainder
end

-- A stored MessagePack list of whole numbers; empty for no value, and nil for any other.
---@param value string|false
---@return number[]?
local function read_list(value)
  if not value or value == EMPTY_LIST then
    return {}
  end
  local readable, list, more = pcall(cmsgpack.unpack, value)
  if not readable or type(list) ~= 'table' or more ~= nil or #list == 0 then
    return nil
  end
  for i = 1, #list do
    local number = list[i]
    if type(number) ~= 'number' or number < 0 or number >= EXACT or number % 1 ~= 0 then
      return nil
    end
  end
  return list
end

-- The PXAT for state that matters until `time`. The second to spare lets a clock that is set
-- back a little still find it.
---@param time number
---@return string
local function expiry(time)
  return format('%d', floor(time / 1000) + 1000)
end

---@param key string
---@param list number[]
---@param time number
local function write_list(key, list, time)
  call('SET', key, cmsgpack.pack(list), 'PXAT', expiry(time))
end

---@param list number[]
---@param index integer
local function remove_pair(list, index)
  table.remove(list, index)
  table.remove(list, index)
end

