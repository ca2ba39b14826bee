//! Encodes and decodes the values that the Lua scripts store in Redis.

use rmp::Marker;

use super::{keyspace::RedisKeyspace, message_pack::MessagePackWriter};
use crate::{
    limit::{Algorithm, MalformedCounterState, PlanId, RawCounterState, RedisEncoding, Time},
    store::{Charge, ChargeReceipts, Receipt},
};

/// In a ticket, this and the plan follow a counter's name, unless the plan is the default.
const PLAN_MARKER: &str = "@plan=";
const PRICE_ROW_MARKER: &str = "@price=";
/// A count below this shares one integer with its plan, so that Redis can increment it in place. The integer has 19
/// digits: ten for this number plus the plan, and nine for the count.
const PACKED_COUNT_LIMIT: u64 = 1_000_000_000;

/// Decodes a counter's Redis value, whose format depends on the limit's algorithm. A missing value is an empty state.
pub fn decode_counter(algorithm: &Algorithm, value: Option<&[u8]>) -> Result<RawCounterState, MalformedCounterState> {
    match (algorithm.redis_encoding(), value) {
        (RedisEncoding::Integer, Some(digits @ [b'0'..=b'9', ..])) => {
            require_lua_safe_state(parse_decimal(digits).map(unpack_integer))
        }
        (RedisEncoding::Integer, Some(_)) => {
            decode_state_list(value).ok().filter(|state| state.len() > 1).ok_or(MalformedCounterState)
        }
        _ => decode_state_list(value),
    }
}

/// Decodes a MessagePack list of unsigned integers. A missing value is an empty state.
pub fn decode_state_list(value: Option<&[u8]>) -> Result<RawCounterState, MalformedCounterState> {
    value.map_or(Ok(RawCounterState::new()), |bytes| require_lua_safe_state(parse_state_list(bytes)))
}

/// Encodes a counter's state in the form that [`decode_counter`] reads.
pub fn encode_counter(algorithm: &Algorithm, state: &[u64]) -> Vec<u8> {
    match (algorithm.redis_encoding(), state) {
        (RedisEncoding::Integer, [count]) => count.to_string().into(),
        (RedisEncoding::Integer, &[count @ ..PACKED_COUNT_LIMIT, plan]) => {
            format!("{}{count:09}", PACKED_COUNT_LIMIT + plan).into()
        }
        _ => encode_state_list(state),
    }
}

fn unpack_integer(number: u64) -> RawCounterState {
    match (number / PACKED_COUNT_LIMIT).checked_sub(PACKED_COUNT_LIMIT).filter(|&plan| u32::try_from(plan).is_ok()) {
        Some(plan) => RawCounterState::from_slice(&[number % PACKED_COUNT_LIMIT, plan]),
        None => RawCounterState::from_slice(&[number]),
    }
}

pub fn encode_state_list(state: &[u64]) -> Vec<u8> {
    let mut packed = MessagePackWriter::with_capacity(1 + 9 * state.len());
    packed.write_list(state);
    packed.into_bytes()
}

/// Decodes a ticket's value, which is a MessagePack list: the time of the charges, the time of the latest renewal, and
/// then each counter's key and charged amount.
pub fn decode_receipts(mut packed: &[u8], keyspace: &RedisKeyspace) -> Option<ChargeReceipts> {
    let length = rmp::decode::read_array_len(&mut packed).ok()?;
    let charged = Time(rmp::decode::read_int(&mut packed).ok()?);
    let renewed = Time(rmp::decode::read_int(&mut packed).ok()?);
    let mut receipt = || {
        let name = str::from_utf8(read_msgpack_string(&mut packed)?).ok()?;
        let (name, plan) = split_row_id(name, PLAN_MARKER)?;
        let (name, price_row) = split_row_id(name, PRICE_ROW_MARKER)?;
        Some(Receipt {
            key: keyspace.parse_name(name.as_bytes())?,
            cost: rmp::decode::read_int(&mut packed).ok()?,
            plan,
            price_row,
        })
    };
    Some(ChargeReceipts {
        charged_at: charged,
        slots_renewed_at: renewed,
        counted_costs: (1..length / 2).map(|_| receipt()).collect::<Option<_>>()?,
    })
}

fn split_row_id<'n>(name: &'n str, marker: &str) -> Option<(&'n str, PlanId)> {
    name.rsplit_once(marker).map_or(Some((name, PlanId::DEFAULT)), |(name, id)| Some((name, PlanId(id.parse().ok()?))))
}

/// Appends a charge's row of prices and its plan to a counter's name in a ticket, as `lua/batch.lua` does.
pub fn append_rows_to_receipt(name: &mut Vec<u8>, charge: &Charge) {
    for (marker, id) in [(PRICE_ROW_MARKER, charge.price_row), (PLAN_MARKER, charge.plan)] {
        if id != PlanId::DEFAULT {
            name.extend_from_slice(marker.as_bytes());
            name.extend_from_slice(itoa::Buffer::new().format(id.0).as_bytes());
        }
    }
}

pub fn read_msgpack_string<'b>(packed: &mut &'b [u8]) -> Option<&'b [u8]> {
    let length = rmp::decode::read_str_len(packed).ok()?;
    packed.split_off(..length as usize)
}

/// Consumes the next value and returns `true` if it is Lua's `false`, which stands for a missing key.
pub fn skip_msgpack_false(packed: &mut &[u8]) -> bool {
    packed.first() == Some(&Marker::False.to_u8()) && packed.split_off_first().is_some()
}

/// Rejects a state that could not be parsed, or that has a number too large for Lua to represent exactly.
fn require_lua_safe_state(state: Option<RawCounterState>) -> Result<RawCounterState, MalformedCounterState> {
    state.filter(|state| state.iter().all(|&number| number <= Time::NEVER.0)).ok_or(MalformedCounterState)
}

/// Parses a decimal count. Like `INCRBY`, it rejects a plus sign and leading zeros.
fn parse_decimal(digits: &[u8]) -> Option<u64> {
    matches!(digits, b"0" | [b'1'..=b'9', ..]).then(|| str::from_utf8(digits).ok()?.parse().ok())?
}

fn parse_state_list(mut bytes: &[u8]) -> Option<RawCounterState> {
    let length = rmp::decode::read_array_len(&mut bytes).ok()?;
    let state = (0..length).map(|_| rmp::decode::read_int(&mut bytes).ok()).collect::<Option<_>>()?;
    bytes.is_empty().then_some(state)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limit::{FixedWindowLimit, Period, WindowCalendar};

    #[test]
    fn a_count_shares_an_integer_with_its_plan_while_it_has_nine_digits() {
        let calendar = WindowCalendar::Local { period: Period::Months(1), zone: jiff::tz::TimeZone::UTC };
        let algorithm = Algorithm::Fixed(FixedWindowLimit::new(1, calendar));
        for (state, stored) in [
            ([0, 0], &b"1000000000000000000"[..]),
            ([999_999_999, u32::MAX.into()], b"5294967295999999999"),
            ([1_000_000_000, 7], b"\x92\xce\x3b\x9a\xca\x00\x07"),
        ] {
            assert_eq!(encode_counter(&algorithm, &state), stored);
            assert_eq!(decode_counter(&algorithm, Some(stored)).unwrap()[..], state);
        }
        assert!(decode_counter(&algorithm, Some(b"5294967296000000000")).is_err());
    }
}
