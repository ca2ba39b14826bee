-- Provides the `fixed` kind of limit, and must match limit/kinds/fixed.rs.
-- A limit is {kind, capacity, end of the window, start of the window}. If its counters record their limit, the end of
-- their retention and the plan follow.
--
-- The stored value is the count as decimal text. Under a table it is {count, plan}, which value_encoding.rs packs into
-- one integer if the count allows. With a retention it is the MessagePack list {count, limit, plan}. A counter's state
-- is the count or list that was read, or false if none was.

local fixed = {} --[[@as LimitKind<number|number[]|false>]]
local find = string.find
local PACKED_COUNT_LIMIT = 1e9

-- Parsed counts are cached, because most are small and a batch reads the same few values many times.
local parsed_counts = {}

function fixed.open(_, value)
  if not value then
    return 0, false
  end
  -- A value is valid only if INCRBY accepts it too, so that no write can fail halfway through a batch.
  local count = parsed_counts[value] or (value == '0' or find(value, '^[1-9]%d*$')) and value + 0
  if count and count < MAX_EXACT then
    parsed_counts[value] = count
    return count, count
  end
  if count and #value == 19 then
    local plan = string.sub(value, 1, 10) - PACKED_COUNT_LIMIT
    count = string.sub(value, 11) + 0
    return plan < 2 ^ 32 and count or nil, { count, plan }
  end
  local is_list, list = pcall(unpack_numbers, value)
  if is_list and (#list == 2 or #list == 3) then
    return list[1], list
  end
end

-- Returns the value to store for a limit whose counters record their plan.
---@param used number
---@param limit Limit
---@return string
local function pack_with_plan(used, limit)
  if limit[5] > limit[3] then
    return cmsgpack.pack({ used, limit[2], limit[6] })
  end
  return used < PACKED_COUNT_LIMIT and format('%d%09d', PACKED_COUNT_LIMIT + limit[6], used)
    or cmsgpack.pack({ used, limit[6] })
end

function fixed.is_outdated(stored, limit)
  if type(stored) == 'table' then
    return limit[6] ~= nil
      and (stored[#stored] ~= limit[6] or (#stored == 3 and stored[2]) ~= (limit[5] > limit[3] and limit[2]))
  end
  return limit[6] ~= nil and stored ~= false and stored > 0
end

function fixed.charge(used, cost)
  local count = used + cost
  return count < MAX_STORED_COUNT and count or MAX_STORED_COUNT
end

function fixed.credit(used, amount)
  return used - amount
end

function fixed.refund(used, cost, _, limit, _, charged_at)
  if charged_at >= limit[4] and charged_at < limit[3] then
    return math.max(used - cost, 0)
  end
end

-- An existing count is incremented, because that leaves the expiry alone and so halves the cost of a write.
function fixed.write(key, used, stored_count, limit)
  if limit[6] then
    call('SET', key, pack_with_plan(used, limit), 'PXAT', expiry_argument(limit[5]))
  elseif type(stored_count) ~= 'number' then
    call('SET', key, used == 1 and '1' or format('%d', used), 'PXAT', expiry_argument(limit[3]))
  elseif used == stored_count + 1 then
    call('INCR', key)
  else
    call('INCRBY', key, format('%d', used - stored_count))
  end
end

