-- Checks a guess at a one-time code. A correct guess deletes the code, and a wrong guess is counted.
-- MemoryOtpState::verify in memory.rs must behave the same.
--
-- KEYS[1]  the recipient's count of wrong guesses
-- KEYS[2]  the recipient's code (see enqueue.lua)
-- ARGV[1]  the deadline (see check_deadline.lua)
-- ARGV[2]  the number of wrong guesses that locks the phone number
-- ARGV[3]  the lock's duration, in milliseconds
-- ARGV[4]  the digest of the guess
-- Reply    { 'right', 0, the tickets for reporting the outcome of the code's sends }, { 'wrong', 0, '' },
--          { 'last', 0, '' } for the wrong guess that locks the number, or { 'locked', milliseconds left, '' }

local code_key, lock_ms, code_digest = KEYS[2], ARGV[3] + 0, ARGV[4]

local stored_code = call('HMGET', code_key, 'proof', 'tickets')
if stored_code[1] == code_digest then
  call('DEL', code_key, guesses_key)
  return { 'right', 0, stored_code[2] }
elseif stored_code[1] then
  local is_last = wrong_guesses + 1 >= max_attempts
  if is_last then
    call('DEL', code_key)
  end
  -- The count lasts at least as long as the code, so that waiting never earns more guesses at the same code.
  call('SET', guesses_key, wrong_guesses + 1, 'PX', string.format('%d', math.max(lock_ms, call('PTTL', code_key))))
  return { is_last and 'last' or 'wrong', 0, '' }
end
return { 'wrong', 0, '' }
