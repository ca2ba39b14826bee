-- Ends the batch script: it decides each request in order, and then writes the keys that changed. It must match
-- store/transaction.rs. batch_start.lua describes the keys, the arguments and the reply.
--
-- batch_script.rs defines `KINDS` just before this file, as the list of the tables that the kinds' files provide.

-- These numbers stand for `ChargePlanMode` and `ChargeEffect` in store/charge_plan.rs, as script_arguments.rs encodes
-- them.
local DECIDE, DRY_RUN = 1, 3
-- Only the effects CHARGE and ATTEMPT can refuse a request. Effect 7 clears a counter.
local CHARGE, ATTEMPT, UNENFORCED_CHARGE, UNENFORCED_ATTEMPT = 1, 2, 3, 4
local CREDIT, REFUND, RECEIPT_ONLY, ADD, EARN, ADD_AT, TAKE_BACK = 5, 6, 8, 9, 10, 11, 12
-- A decision's optional fields are at these offsets from its index in `extras`.
local TICKET_KEY, TICKET_LIFETIME, MAX_DELAY = 0, 1, 2
-- A charge's optional fields are at these offsets from its index in `extras`. RECEIPT is 0, or else the plan plus 1.
local BAN_KEY, PASS_KEY, PASS_DURATION, CHARGED_AT, RECEIPT, BAN_DURATIONS, PRICE_ROW = 0, 1, 2, 3, 4, 5, 6

local decisions, extras, ban_durations = cmsgpack.unpack(ARGV[5])

-- Each limit's kind index is replaced with the kind itself, which saves a lookup on every later call.
for i = 1, #limits do
  limits[i].fast_charge, limits[i][1] = FAST_CHARGES[limits[i][1]], KINDS[limits[i][1]]
end

-- A counter that has room for the whole batch is not opened. It gets this limit, which only adds up what is counted.
local UNLIMITED = { { charge = function(counted, cost) return counted + cost end }, math.huge }

-- These per-key lists start as copies of the stored values only because copying allocates the right size in one step.
local used, states, changed = { unpack(values) }, { unpack(values) }, { unpack(values) }
local latest_entry_times, real_limits = { unpack(values) }, { unpack(values) }
for key = 1, #values do
  local limit = limits[limit_of_key[key]]
  real_limits[key], changed[key] = limit, false
  if prepared_values[key] then
    limit_of_key[key], used[key] = UNLIMITED, 0
  else
    limit_of_key[key] = limit
    used[key], states[key], latest_entry_times[key] = limit[1].open(limit, values[key], now)
  end
end

-- Returns whether a charge is admitted given its ban and captcha pass (nil if either is malformed), and whether the
-- client is banned.
---@param extra integer
---@param has_room boolean
---@return boolean? admitted
---@return boolean? banned
local function check_flags(extra, has_room)
  local ban_key, pass_key = extras[extra + BAN_KEY], extras[extra + PASS_KEY]
  if (ban_key > 0 and not used[ban_key]) or (pass_key > 0 and not used[pass_key]) then
    return nil
  end
  local banned = ban_key > 0 and now < states[ban_key][1]
  local has_pass = pass_key > 0 and (extras[extra + PASS_DURATION] > 0 or now < states[pass_key][1])
  return (has_room or has_pass) and not (banned and extras[extra + BAN_DURATIONS] > 0), banned
end

-- Marks a ban or captcha pass as changed, and returns a state for it that is safe to modify.
---@param key integer
---@return Flag
local function flag_for_update(key)
  states[key], changed[key] = states[key] == MISSING_FLAG and { 0, 0 } or states[key], true
  return states[key]
end

-- Grants a captcha pass or starts a ban if the charge calls for one. Returns whether the charge may count, and whether
-- to clear its counter.
---@param extra integer
---@param is_attempt boolean
---@param has_room boolean
---@param banned boolean
---@return boolean counts
---@return boolean? clears_counter
local function update_flags(extra, is_attempt, has_room, banned)
  if extras[extra + PASS_DURATION] > 0 then
    activate_flag_until(flag_for_update(extras[extra + PASS_KEY]), now + extras[extra + PASS_DURATION], 0)
  end
  if is_attempt and not banned and not has_room and extras[extra + BAN_DURATIONS] > 0 then
    start_ban(flag_for_update(extras[extra + BAN_KEY]), ban_durations[extras[extra + BAN_DURATIONS]], now)
    return false, true
  end
  return not (is_attempt and banned)
end

---@param key integer
---@param amount number
local function credit(key, amount)
  if amount > 0 then
    used[key], changed[key] = limit_of_key[key][1].credit(used[key], amount, states[key]), true
  end
end

---@param key integer
local function clear(key)
  local limit = limit_of_key[key]
  if limit[1].forget then
    used[key], changed[key] = 0, limit[1].forget(states[key], limit) or changed[key]
  else
    credit(key, used[key])
  end
end

-- Applies an effect that lowers a counter's usage: a credit, a refund, a clear or earned room.
---@param key integer
---@param cost number
---@param effect integer
---@param extra integer
local function reduce_usage(key, cost, effect, extra)
  local limit = limit_of_key[key]
  local earn = limit[1].earn
  if effect == EARN then
    if earn and cost > 0 then
      used[key], changed[key] = earn(cost, states[key], now, used[key]), true
    end
  elseif effect == CREDIT then
    credit(key, math.min(cost, used[key]))
  elseif effect ~= REFUND then
    clear(key)
  elseif cost > 0 and (used[key] > 0 or limit[1].refunds_without_usage) then
    local new_usage = limit[1].refund(used[key], cost, states[key], limit, now, extras[extra + CHARGED_AT])
    used[key], changed[key] = new_usage or used[key], changed[key] or new_usage ~= nil
  end
end

-- Applies a cost that needs no room and gets no receipt: one that was spent earlier, or that is taken from a balance.
---@param key integer
---@param cost number
---@param effect integer
---@param extra integer
local function raise_usage(key, cost, effect, extra)
  local limit, state = limit_of_key[key], states[key]
  local charge_ended_window = effect == ADD_AT and limit[1].charge_ended_window
  if not (charge_ended_window and charge_ended_window(cost, state, extras[extra + CHARGED_AT])) then
    used[key] = limit[1].charge(used[key], cost, state, limit, now)
  end
  if effect == TAKE_BACK and limit[1].earn then
    used[key] = limit[1].earn(0, state, now, used[key])
  end
  changed[key] = true
end

-- These tables remember each charge's result between the two loops of `decide`, by the charge's offset in its decision.
local has_room_by_offset, banned_by_offset = {}, {}
-- For each admitted request that needs one, this holds the packed record of its charges, which is stored so that they
-- can be settled later. It is keyed by the request's index in `extras`.
local tickets = {}

-- Checks and then applies one decision, which begins at `decisions[start]`. Its last charge begins at `last_charge`.
---@param start integer
---@param last_charge integer
---@return string verdict
local function decide(start, last_charge)
  local passed, decision_extra = decisions[start + 1] == DECIDE, decisions[start + 3]
  local max_delay = decision_extra > 0 and extras[decision_extra + MAX_DELAY] < NEVER
    and extras[decision_extra + MAX_DELAY]
  for i = start + 4, last_charge, 4 do
    local key, added, extra = decisions[i], decisions[i + 1], decisions[i + 3]
    local limit, usage = limit_of_key[key], used[key]
    if not usage then
      return '!'
    elseif limit[1].added_usage then
      added = limit[1].added_usage(added, states[key])
    end
    local has_room = usage + added <= (limit[1].capacity and limit[1].capacity(states[key]) or limit[2])
    if max_delay and has_room and added > 0 then
      local delay = limit[1].delay
      has_room = not delay or delay(usage + added, states[key], limit) <= max_delay
    end
    has_room_by_offset[i - start] = has_room
    ---@type boolean?
    local admitted = has_room
    if extra > 0 then
      admitted, banned_by_offset[i - start] = check_flags(extra, has_room)
      if admitted == nil then
        return '!'
      end
    end
    passed = passed and (admitted or decisions[i + 2] > ATTEMPT)
  end
  if decisions[start + 1] == DRY_RUN then
    return '-'
  end

  ---@type (number|string)[]|false
  local receipts = passed and decision_extra > 0 and extras[decision_extra + TICKET_KEY] > 0 and { now, now }
  for i = start + 4, last_charge, 4 do
    local key, cost, effect, extra = decisions[i], decisions[i + 1], decisions[i + 2], decisions[i + 3]
    local is_attempt, has_room = effect == ATTEMPT or effect == UNENFORCED_ATTEMPT, has_room_by_offset[i - start]
    local counts = is_attempt
      or (passed and (has_room and (effect == CHARGE or effect == UNENFORCED_CHARGE) or effect == ADD))
    if extra > 0 then
      local may_count, clears_counter = update_flags(extra, is_attempt, has_room, banned_by_offset[i - start])
      counts = counts and may_count
      if clears_counter then
        clear(key)
      end
      if receipts and extras[extra + RECEIPT] > 0 then
        local length, plan, price_row = #receipts, extras[extra + RECEIPT] - 1, extras[extra + PRICE_ROW]
        local name = price_row > 0 and format('%s@price=%d', keys[key], price_row) or keys[key]
        receipts[length + 1] = plan > 0 and format('%s@plan=%d', name, plan) or name
        receipts[length + 2] = (counts or effect == RECEIPT_ONLY) and cost or 0
      end
    end
    if counts and cost > 0 then
      local limit = limit_of_key[key]
      used[key], changed[key] = limit[1].charge(used[key], cost, states[key], limit, now), true
    elseif counts and effect == ADD then
      changed[key] = changed[key] or used[key] > 0
    elseif passed and effect >= CREDIT and (effect < RECEIPT_ONLY or effect == EARN) then
      reduce_usage(key, cost, effect, extra)
    elseif passed and effect >= ADD_AT and cost > 0 then
      raise_usage(key, cost, effect, extra)
    elseif not has_room and effect <= UNENFORCED_ATTEMPT then
      local limit = limit_of_key[key]
      changed[key] = changed[key] or (limit[1].is_outdated and limit[1].is_outdated(states[key], limit)) or false
    end
  end
  if receipts then
    tickets[decision_extra] = cmsgpack.pack(receipts)
  end
  return passed and '+' or '-'
end

local verdicts, count, start, length = {}, 0, 1, #decisions
while start <= length do
  local last_charge = start + 4 * decisions[start + 2]
  count = count + 1
  verdicts[count] = now > decisions[start] and 't' or decide(start, last_charge)
  start = last_charge + 4
end

for key = 1, #values do
  if changed[key] then
    local limit = real_limits[key]
    if not prepared_values[key] then
      limit[1].write(keys[key], used[key], states[key], limit, now, latest_entry_times[key])
    elseif used[key] == cost_totals[key] then
      write_fast_charge(keys[key], prepared_values[key], prepared_modes[key])
    else
      write_fast_charge(keys[key], limit.fast_charge(limit, values[key], used[key]))
    end
  end
end
for decision_extra, receipts in pairs(tickets) do
  local expires_at = now + extras[decision_extra + TICKET_LIFETIME]
  call('SET', keys[extras[decision_extra + TICKET_KEY]], receipts, 'PXAT', expiry_argument(expires_at))
end
return cmsgpack.pack({ now, table.concat(verdicts), values, restored_budgets })
