-- Provides the `fast_charge` functions of the kinds that store a MessagePack list. fast_charges.lua describes them.
-- They cut and join the stored bytes where they can, because packing a whole list is slow.
--
-- batch_script.rs puts this file inside an `if`, so that a batch of fixed windows does not create its functions.

local byte, sub, unpack_limit = string.byte, string.sub, cmsgpack.unpack_limit
-- These are MessagePack's markers. A short list's marker is SHORT_LIST plus its length.
local SHORT_LIST, MAX_SHORT_LIST_LENGTH, LONG_LIST, UINT64 = 0x90, 15, 0xdc, 0xcf

-- Redis stores a value of up to this size in its header's allocation, which SETRANGE would undo.
local MAX_REWRITTEN_BYTES = 44
-- This records whether the user's ACL allows SETRANGE, once that has been asked.
local may_overwrite = nil

-- These caches are indexed by amount. Most charges have the same few amounts, and packing is slow.
local log_entries, one_entry_logs, drained_rates = {}, {}, {}

-- Unpacks a log of entries that have `width` numbers each. The log's first entry starts at index 2. Also returns the
-- index and the byte offset of the first entry that has not expired.
---@param value string
---@param width integer
---@param period number
---@return number[] log
---@return integer first
---@return integer first_offset
local function unpack_log(value, width, period)
  local marker, byte2, byte3, byte4 = byte(value, 1, 4)
  local length, offset = marker - SHORT_LIST, 1
  if marker == LONG_LIST and byte4 == UINT64 then
    length, offset = byte2 * 256 + byte3, 3
  elseif length > MAX_SHORT_LIST_LENGTH or byte2 ~= UINT64 then
    error()
  end
  local log, first = { unpack_limit(value, length, offset) }, 2
  if log[1] ~= END_OF_VALUE or #log ~= length + 1 or length % width ~= 0 or log[#log - width + 1] > now then
    error()
  end
  while first <= length and log[first] <= now - period do
    first = first + width
  end
  return log, first, first == 2 and offset or first > length and #value or unpack_limit(value, first - 2, offset)
end

-- Returns a list of `length` numbers: those that `value` holds between two byte offsets, and then `last_entry`.
---@param length integer
---@param value string
---@param from_offset integer
---@param to_offset integer
---@param last_entry string
---@return string
local function splice_log(length, value, from_offset, to_offset, last_entry)
  -- An entry starts with a time. If the byte there says otherwise, the value is not packed as the scripts pack it.
  if to_offset < #value and byte(value, to_offset + 1) ~= UINT64 then
    error()
  end
  local marker = length > MAX_SHORT_LIST_LENGTH and struct.pack('>BH', LONG_LIST, length)
    or string.char(SHORT_LIST + length)
  return marker .. sub(value, from_offset + 1, to_offset) .. last_entry
end

-- Returns how to store a log whose latest entry had the time `latest`, as `write_log` in lists.lua would.
---@param period number
---@param latest number
---@return string|false
local function log_expiry(period, latest)
  local step = (period - period % 64) / 64
  local step_start = now - now % step
  return latest < step_start and expiry_argument(step_start + step + period)
end

---@param amount number
---@return string
local function log_entry(amount)
  log_entries[amount] = log_entries[amount] or cmsgpack.pack(now, amount)
  return log_entries[amount]
end

function fast_charge.sliding(limit, value, cost)
  local capacity, period = limit[2], limit[3]
  -- Most logs are missing or have one small entry. If the charge joins that entry, the result is in the cache.
  local latest, amount = 0, 0
  if value and #value == 11 then
    local markers
    markers, latest, amount = struct.unpack('>HI8B', value)
    if markers ~= (SHORT_LIST + 2) * 256 + UINT64 or amount > 127 or latest > now then
      return
    end
  end
  local expiry = log_expiry(period, latest)
  if not value or (expiry == KEEP_EXPIRY and capacity > 64) then
    amount = amount + cost
    one_entry_logs[amount] = one_entry_logs[amount] or cmsgpack.pack({ now, amount })
    return amount <= capacity and one_entry_logs[amount] or nil, expiry
  end

  local log, first, first_offset = unpack_log(value, 2, period)
  local last, total = #log - 1, cost
  for i = first + 1, last + 1, 2 do
    total = total + log[i]
  end
  if total > capacity or total < cost or total % 1 ~= 0 then
    return
  end
  expiry = log_expiry(period, log[last])
  if log[last] == now or (expiry == KEEP_EXPIRY and capacity > 64) then
    local last_offset, entry = #value - #log_entry(log[last + 1]), log_entry(log[last + 1] + cost)
    -- Lua hashes every byte of a new string, so a long log is changed in place where the user's ACL allows it.
    if first == 2 and last_offset > MAX_REWRITTEN_BYTES and byte(value, last_offset + 1) == UINT64 then
      if may_overwrite == nil then
        may_overwrite = select(2, pcall(redis.acl_check_cmd, 'SETRANGE', keys[1], '0', '')) == true
      end
      if may_overwrite then
        return entry, last_offset
      end
    end
    return splice_log(last + 2 - first, value, first_offset, last_offset, entry), expiry
  end
  return splice_log(last + 4 - first, value, first_offset, #value, log_entry(cost)), expiry
end

function fast_charge.conversion(limit, value, cost)
  local units, marker, _, long_length = cost * UNITS_PER_SEND, byte(value or '', 1, 3)
  -- A list of even length is a log of outstanding sends, which is charged as a `sliding` limit is.
  if not value or (marker == LONG_LIST and long_length or marker) % 2 == 0 then
    return fast_charge.sliding({ limit[1], limit[2] * UNITS_PER_SEND, limit[3] }, value, units)
  end
  -- Otherwise the sends spend room. The usual case leaves the latest entry some, and so leaves the expiry alone.
  local log, trailing_value = cmsgpack.unpack(value)
  local latest_room = #log - 1
  if trailing_value == nil and log[#log] == ROOM_MARKER and log[1] > now - limit[3] and log[latest_room] > units then
    log[latest_room] = log[latest_room] - units
    return cmsgpack.pack(log), KEEP_EXPIRY
  end
end

function fast_charge.distinct(limit, value, fingerprint)
  local capacity, period = math.min(limit[2], MAX_DISTINCT_VALUES), limit[3]
  if not value then
    return capacity > 0 and cmsgpack.pack({ now, fingerprint, 1 }) or nil, log_expiry(period, 0)
  end
  local log, first, first_offset = unpack_log(value, 3, period)
  local last = #log - 2
  for i = first, last - 3, 3 do
    if log[i + 1] == fingerprint then
      return
    end
  end
  local is_repeat = first <= last and log[last + 1] == fingerprint
  local length, expiry = last + (is_repeat and 3 or 6) - first, log_expiry(period, log[last])
  if length > 3 * capacity then
    return
  end
  local uses = is_repeat and log[last + 2] + 1 or 1
  if length == 3 then
    return cmsgpack.pack({ now, fingerprint, uses }), expiry
  end
  local to_offset = is_repeat and #value - #cmsgpack.pack(now, fingerprint, uses - 1) or #value
  return splice_log(length, value, first_offset, to_offset, cmsgpack.pack(now, fingerprint, uses)), expiry
end

function fast_charge.rate(limit, value, cost)
  local capacity, period, units_per_period = limit[2], limit[3], limit[4]
  -- The backlog is the debt in units multiplied by the period, which keeps a partly drained unit an integer.
  local backlog = 0
  if value then
    local next_offset, debt, progress, drained_until = unpack_limit(value, 3, 1)
    if next_offset ~= END_OF_VALUE or byte(value) ~= SHORT_LIST + 3 or debt > capacity or drained_until > now then
      return
    elseif debt * period >= MAX_EXACT / 8 or debt < 0 or progress < 0 or (debt + progress) % 1 ~= 0 then
      return
    end
    backlog = debt * period - progress - (now - drained_until) * units_per_period
  end
  local is_drained = backlog <= 0
  backlog = (is_drained and 0 or backlog) + cost * period
  if backlog > capacity * period or backlog >= MAX_EXACT / 8 then
    return
  end
  local expiry = expiry_argument(now + floor((backlog + units_per_period - 1) / units_per_period))
  if is_drained then
    drained_rates[cost] = drained_rates[cost] or cmsgpack.pack({ cost, 0, now })
    return drained_rates[cost], expiry
  end
  local progress = -backlog % period
  return cmsgpack.pack({ (backlog + progress) / period, progress, now }), expiry
end

-- The usual case changes the open window and not the anchor, so the ended windows are copied without being unpacked.
function fast_charge.anchored(limit, value, cost)
  if not value then
    return
  end
  local header_bytes = byte(value) == LONG_LIST and 3 or 1
  local offset, anchor, count, _, _, window_start, window_end = unpack_limit(value, 6, header_bytes)
  local first_anchor, last_anchor = limit[10] or 0, limit[11] or 0
  local keeps_anchor = first_anchor > last_anchor or (anchor >= first_anchor and anchor <= last_anchor)
  if keeps_anchor and now < window_end and count + cost <= limit[2] and count >= 0 and count % 1 == 0 then
    local open_window = cmsgpack.pack(anchor, count + cost, limit[2], limit[3], window_start, window_end)
    local ended_windows = offset == END_OF_VALUE and '' or sub(value, offset + 1)
    return sub(value, 1, header_bytes) .. open_window .. ended_windows, expiry_argument(window_end + limit[5])
  end
end

function fast_charge.balance(limit, value, cost)
  if not value then
    return
  end
  local offset, spent, start, plan, held, topped_up_at = unpack_limit(value, 5, 1)
  local is_unlimited = start >= UNLIMITED_AMOUNT
  local keeps_start = plan == limit[3] and is_unlimited == (limit[2] >= UNLIMITED_AMOUNT)
  local is_well_formed = offset == END_OF_VALUE and byte(value) == SHORT_LIST + 5 and spent >= 0 and spent % 1 == 0
  if keeps_start and is_well_formed and spent + cost <= (is_unlimited and UNLIMITED_AMOUNT or 0) + held then
    return cmsgpack.pack({ spent + cost, start, plan, held, topped_up_at }), KEEP_EXPIRY
  end
end
