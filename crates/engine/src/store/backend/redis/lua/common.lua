-- Provides the types and helpers that the scripts for counters share, and takes no keys or arguments itself. All times
-- are microseconds since the epoch.
--
-- Lua's numbers are doubles, which are exact for integers below 2^53. `tostring` and `..` keep only 14 digits, so
-- numbers must be turned into text with `%d`.

-- A limit is a list of its kind, its capacity, and then the numbers that the kind's file describes.
---@class Limit
---@field [1] LimitKind<any>
---@field [integer] number

-- Each kind of limit defines a local table of these functions, named after its file. batch_script.rs lists the tables
-- in `KINDS`. The functions follow `KindCounter` in limit/kind_traits.rs.
--
-- A counter's usage is passed separately from the rest of its state, so that a fixed window needs no table: creating
-- one takes longer than all of a fixed window's arithmetic.
--
-- `open` returns the usage (nil if the value is malformed), the state, and for a log the time of its latest entry,
-- which `write` receives as `previous_latest`. `charge`, `credit` and `refund` return the new usage; `refund` returns
-- nil if the charge no longer counts. `delay` returns the delay of a request that raises the usage to `used`.
---@class LimitKind<S>
---@field open fun(limit: Limit, value: string|false, now: number): number?, S?, number?
---@field added_usage (fun(cost: number, state: S): number)? A kind omits this if a charge always adds its cost.
---@field delay (fun(used: number, state: S, limit: Limit): number)? A kind omits this if it never delays requests.
---@field charge fun(used: number, cost: number, state: S, limit: Limit, now: number): number
---@field credit fun(used: number, amount: number, state: S): number
---@field refund fun(used: number, cost: number, state: S, limit: Limit, now: number, charged_at: number): number?
---@field refunds_without_usage boolean?
---@field earn (fun(amount: number, state: S, now: number, used: number): number)? A kind omits this if it cannot earn.
---@field charge_ended_window (fun(cost: number, state: S, spent_at: number): boolean)? Most kinds retain no windows.
---@field capacity (fun(state: S): number)? A kind omits this if the limit holds its capacity.
---@field forget (fun(state: S, limit: Limit): boolean)? A kind omits this if a credit of its whole usage clears it.
---@field is_outdated (fun(state: S, limit: Limit): boolean)? A kind omits this if it does not record its limit.
---@field write fun(key: string, used: number, state: S, limit: Limit, now: number, previous_latest: number?)

local call, floor, format, pcall, cmsgpack = redis.call, math.floor, string.format, pcall, cmsgpack
local MAX_EXACT = 2 ^ 53
-- These constants must match limit/mod.rs, limit/kinds/fixed.rs and limit/kinds/distinct.rs.
local UNLIMITED_AMOUNT, MAX_STORED_COUNT, MAX_DISTINCT_VALUES = 1e15, 4e15, 1000
-- These constants must match limit/kinds/conversion.rs.
local UNITS_PER_SEND, MAX_SENDS, ROOM_MARKER = 1e6, 1e9, 1

-- Expiry arguments are cached, because a batch has few different ones and formatting a number is slow.
local expiry_arguments = {}

-- Returns the PXAT argument for state that is needed until `time`. It adds one second, so that the state is still
-- there if the clock is set back a little.
---@param time number
---@return string
local function expiry_argument(time)
  expiry_arguments[time] = expiry_arguments[time] or format('%d', floor(time / 1000) + 1000)
  return expiry_arguments[time]
end

-- Raises an error unless the value is a list of integers. Comparing any other type with 0 raises one by itself.
---@param value string
---@return number[]
local function unpack_numbers(value)
  local list, trailing_value = cmsgpack.unpack(value)
  local length = #list
  if trailing_value ~= nil or length == 0 then
    error()
  end
  for i = 1, length do
    local number = list[i]
    if number < 0 or number >= MAX_EXACT or number % 1 ~= 0 then
      error()
    end
  end
  return list
end

