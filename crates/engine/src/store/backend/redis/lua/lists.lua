-- Provides the helpers that read and write stored MessagePack lists of integers. It needs common.lua before it, and
-- takes no keys or arguments itself.

local EMPTY_LIST = '\144'

-- Decodes a stored list of integers. Returns an empty list for a missing value, and nil for a malformed one.
---@param value string|false
---@return number[]?
local function read_list(value)
  if not value or value == EMPTY_LIST then
    return {}
  end
  local is_valid, list = pcall(unpack_numbers, value)
  return is_valid and list or nil
end

---@param key string
---@param list number[]
---@param expires_at number
local function write_list(key, list, expires_at)
  call('SET', key, cmsgpack.pack(list), 'PXAT', expiry_argument(expires_at))
end

-- Writes a log with its expiry rounded up to a 64th of the period, so that a busy log can mostly keep its expiry.
-- Setting an expiry takes as long as the rest of a write. The period is part of the key, so it cannot have changed.
---@param key string
---@param log number[]
---@param period number
---@param latest number? This is the time of the log's latest entry, or nil if the log is empty.
---@param previous_latest number?
---@param now number
local function write_log(key, log, period, latest, previous_latest, now)
  if not latest then
    return write_list(key, log, now)
  end
  local step = (period - period % 64) / 64
  local step_start = latest - latest % step
  if previous_latest and previous_latest - previous_latest % step == step_start then
    call('SET', key, cmsgpack.pack(log), 'KEEPTTL')
  else
    write_list(key, log, step_start + step + period)
  end
end

---@param list number[]
---@param index integer
local function remove_pair(list, index)
  table.remove(list, index)
  table.remove(list, index)
end

