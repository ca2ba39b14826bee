//! Works out what the batch script's fast path needs, so that Redis need not look at single requests.
//!
//! Nearly every counter has room for all the charges that a batch makes to it. The script then charges their sum in one
//! step: see `lua/fast_path.lua`.

use super::{batch::ScriptBatch, keyspace::RedisKeyspace, message_pack::MessagePackWriter, value_encoding};
use crate::{
    limit::{MAX_LIMIT_COUNT, whole_micros},
    store::ChargePlanMode,
};

/// Returns whether every request of the batch passes and does nothing but count, provided that its counters have room
/// and none of its bans or captcha passes is stored.
pub fn may_answer(batch: &ScriptBatch<'_>) -> bool {
    batch.jobs().map(|batched| &batched.job.charge_plan).all(|charge_plan| {
        charge_plan.mode == ChargePlanMode::Decide
            && charge_plan.charges.iter().all(|charge| charge.captcha_pass.is_none_or(|pass| pass.grant_for.is_none()))
    })
}

/// Returns the sum of each counter's costs, or 0 for a counter whose charges must be made one by one.
pub fn cost_totals(batch: &ScriptBatch<'_>) -> Vec<u64> {
    let mut totals = vec![Some(0); batch.counters.len()];
    for batched in batch.jobs() {
        let charge_plan = &batched.job.charge_plan;
        for (charge, &counter) in charge_plan.charges.iter().zip(batched.counter_indices) {
            let only_needs_room =
                charge.needs_limit_check() && !(charge_plan.max_delay.is_some() && charge.algorithm.can_delay());
            // The cost of a `distinct` charge is a fingerprint, and fingerprints cannot be added up.
            totals[counter] = totals[counter]
                .filter(|&total| only_needs_room && (total == 0 || !charge.algorithm.counts_distinct_values()))
                .map(|total| total + charge.cost)
                .filter(|&total| total <= MAX_LIMIT_COUNT);
        }
    }
    totals.into_iter().map(Option::unwrap_or_default).collect()
}

/// Packs each ticket as it is stored if all its charges count. The script adds the two times, which only it knows.
pub fn pack_tickets(packed: &mut MessagePackWriter, batch: &ScriptBatch<'_>, keyspace: &RedisKeyspace) {
    let (mut part, mut name) = (MessagePackWriter::default(), Vec::new());
    for batched in batch.jobs() {
        let charge_plan = &batched.job.charge_plan;
        let Some((_, lifetime)) = charge_plan.ticket_key_and_lifetime else { continue };
        let receipts =
            charge_plan.charges.iter().zip(batched.counter_indices).filter(|(charge, _)| charge.needs_receipt);
        packed.write_number(whole_micros(lifetime));
        part.begin_list(2 + 2 * receipts.clone().count());
        part.flush(|before_times| packed.write_string(before_times));
        for (charge, &counter) in receipts {
            name.clear();
            keyspace.write_name(&mut name, &charge.key, batch.limits[batch.counters[counter].1]);
            value_encoding::append_rows_to_receipt(&mut name, charge);
            part.write_string(&name);
            part.write_number(charge.cost);
        }
        part.flush(|after_times| packed.write_string(after_times));
    }
}
