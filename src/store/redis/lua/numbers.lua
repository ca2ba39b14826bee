-- Time and stored state. Each script is joined from files of this folder, this one first.
--
-- Lua's numbers are doubles, exact for whole numbers below 2^53. `tostring` and `..` keep only
-- 14 digits, so numbers become text through `%d` alone.

---@class Limit Its algorithm's number, its capacity, then that algorithm's own numbers.
---@field [integer] number

-- A counter is its use and, beside it, whatever else its algorithm needs. They are kept apart so
-- that a fixed window costs no table: making one takes longer than all of its arithmetic.
---@class Algorithm<S>
---@field open fun(limit: Limit, value: string|false, now: number): number?, S? Nil if the value is malformed.
---@field needs fun(cost: number, state: S): number Only where that is not the cost.
---@field delay (fun(used: number, state: S, limit: Limit): number)? For the request that brings the use to this.
---@field charge fun(used: number, cost: number, state: S, limit: Limit, now: number): number
---@field give_back fun(used: number, amount: number, state: S): number
---@field refund fun(used: number, cost: number, state: S, limit: Limit, now: number, charged: number): number?
---@field write fun(key: string, used: number, state: S, limit: Limit, now: number)

local call, floor, format, type = redis.call, math.floor, string.format, type
local EXACT = 2 ^ 53
local EMPTY_LIST = '\144'

---@param given number A time, or 0 for Redis's own.
---@return number
local function time_or(given)
  if given > 0 then
    return given
  end
  local time = call('TIME')
  return time[1] * 1e6 + time[2]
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

-- A batch has few different ones, and making text of a number is slow.
local expiries = {}

-- The PXAT for state that matters until `time`. The second to spare lets a clock that is set
-- back a little still find it.
---@param time number
---@return string
local function expiry(time)
  expiries[time] = expiries[time] or format('%d', floor(time / 1000) + 1000)
  return expiries[time]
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

