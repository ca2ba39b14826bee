//! Encodes a batch as the batch script's keys and arguments, in the format that `lua/batch_start.lua` describes.

use std::time::Duration;

use indexmap::IndexSet;

use super::{
    batch::{BatchLimit, ScriptBatch},
    clock::RedisClockSample,
    fast_path,
    keyspace::RedisKeyspace,
    message_pack::MessagePackWriter,
};
use crate::{
    limit::{BanDurations, Kind, Time, TimeWindow, WaitTime, whole_micros},
    store::{Charge, ChargeEffect, ChargePlanMode, Key},
};

/// The Lua script reads a ban or captcha pass as a zero-capacity limit, whose kind is the last entry in `KINDS`.
const BAN_OR_PASS_PSEUDO_LIMIT: [u64; 2] = [lua_index(Kind::ALL.len()), 0];

/// Holds everything that one call of the batch script is made from.
#[derive(Clone, Copy)]
pub struct BatchScriptCall<'c> {
    pub batch: &'c ScriptBatch<'c>,
    /// A batch with no requests is a probe, and passes these keys instead of its own.
    pub probe_keys: &'c [Key],
    pub keyspace: &'c RedisKeyspace,
    pub clock: RedisClockSample,
    /// If this is set, the script uses this time instead of Redis's clock.
    pub time_override: Option<Time>,
}

impl BatchScriptCall<'_> {
    /// Returns whether the keys lie in several Redis Cluster slots, so that only the first can be declared.
    pub fn spans_cluster_slots(&self) -> bool {
        self.probe_keys.len() > 1 || self.batch.spans_cluster_slots()
    }

    /// Appends the key count, keys and arguments to an `EVAL` or `EVALSHA` command.
    pub fn append_to(&self, command: &mut redis::Cmd) {
        let Self { batch, keyspace, .. } = *self;
        let keys = batch.keys().chain(self.probe_keys.iter().map(|key| (key, None)));
        let spans_slots = self.spans_cluster_slots();
        let declared_count = if spans_slots { 1 } else { keys.clone().count() };
        command.arg(declared_count);
        keyspace.for_each_name(keys.clone().take(declared_count), |name| _ = command.arg(name));

        let mut packed = MessagePackWriter::with_capacity(128 + 64 * batch.charge_count());
        let mut append = |pack: &dyn Fn(&mut MessagePackWriter)| {
            pack(&mut packed);
            packed.flush(|bytes| _ = command.arg(bytes));
        };
        let may_all_pass = fast_path::may_answer(batch);
        append(&|packed| self.pack_times_and_limits(packed, may_all_pass));
        append(&|packed| pack_limit_of_each_key(packed, batch));
        append(&|packed| packed.write_numbers(&fast_path::cost_totals(batch)));
        append(&|packed| {
            if may_all_pass {
                fast_path::pack_tickets(packed, batch, keyspace);
            }
        });
        append(&|packed| pack_batch_decisions(packed, batch, &self.clock));
        if spans_slots {
            append(&|packed| keyspace.for_each_name(keys.clone(), |name| packed.write_string(name)));
        }
    }

    fn pack_times_and_limits(&self, packed: &mut MessagePackWriter, may_all_pass: bool) {
        let batch = self.batch;
        let open_windows = batch.limits.iter().filter(|(limit, _)| limit.time_in_ended_window.is_none());
        let common_window =
            open_windows.filter_map(|(_, &window)| window).fold(TimeWindow::ALWAYS, TimeWindow::intersection);
        let earliest_deadline = batch.jobs().map(|batched| batched.job.deadline).min().filter(|_| may_all_pass);
        packed.write_numbers(&[
            self.time_override.unwrap_or_default().0,
            common_window.start.0,
            common_window.end.min(Time::NEVER).0,
            earliest_deadline.map_or(0, |deadline| self.clock.to_redis_deadline(deadline).0),
            batch.job_count() as u64,
        ]);

        packed.begin_list(batch.limits.len() + 1);
        for &BatchLimit { algorithm, time_in_ended_window } in batch.limits.keys() {
            let numbers = algorithm.lua_arguments(time_in_ended_window.unwrap_or(batch.estimated_time));
            packed.begin_list(2 + numbers.len());
            packed.write_numbers(&[lua_index(algorithm.kind() as usize), algorithm.capacity()]);
            packed.write_numbers(&numbers);
        }
        packed.write_list(&BAN_OR_PASS_PSEUDO_LIMIT);

        packed.begin_list(3 * batch.minimum_spends.len());
        for &(counter, minimum) in &batch.minimum_spends {
            packed.write_numbers(&[lua_index(counter), minimum.spent, minimum.raises_existing_counter.into()]);
        }
    }
}

fn pack_limit_of_each_key(packed: &mut MessagePackWriter, batch: &ScriptBatch<'_>) {
    let bans_and_passes = batch.ban_and_pass_keys.iter().map(|_| batch.limits.len());
    for limit in batch.counters.iter().map(|&(_, limit)| limit).chain(bans_and_passes) {
        packed.write_number(lua_index(limit));
    }
}

fn pack_batch_decisions(packed: &mut MessagePackWriter, batch: &ScriptBatch<'_>, clock: &RedisClockSample) {
    let (mut extras, mut tickets) =
        (OptionalScriptArguments::default(), batch.counters.len() + batch.ban_and_pass_keys.len()..);
    packed.begin_list(4 * (batch.job_count() + batch.charge_count()));
    for batched in batch.jobs() {
        let charge_plan = &batched.job.charge_plan;
        let mode = match charge_plan.mode {
            ChargePlanMode::Decide => 1,
            ChargePlanMode::Refused => 2,
            ChargePlanMode::DryRun => 3,
        };
        let ticket =
            charge_plan.ticket_key_and_lifetime.as_ref().and_then(|&(_, lifetime)| Some((tickets.next()?, lifetime)));
        let extra = extras.add_for_decision(ticket, charge_plan.max_delay);
        packed.write_numbers(&[
            clock.to_redis_deadline(batched.job.deadline).0,
            mode,
            charge_plan.charges.len() as u64,
            extra,
        ]);
        for (charge, &counter_index) in charge_plan.charges.iter().zip(batched.counter_indices) {
            let extra = extras
                .add_for_charge(charge, |flag| lua_index(batch.counters.len() + batched.ban_and_pass_indices[flag]));
            packed.write_numbers(&[lua_index(counter_index), charge.cost, effect_code(charge), extra]);
        }
    }
    extras.pack_into(packed);
}

/// Returns the number by which the script knows a charge's effect and whether the charge is enforced.
fn effect_code(charge: &Charge) -> u64 {
    match (charge.effect, charge.enforced) {
        (ChargeEffect::Charge, true) => 1,
        (ChargeEffect::Attempt, true) => 2,
        (ChargeEffect::Charge, false) => 3,
        (ChargeEffect::Attempt, false) => 4,
        (ChargeEffect::Credit, _) => 5,
        (ChargeEffect::Refund(_), _) => 6,
        (ChargeEffect::Clear, _) => 7,
        (ChargeEffect::ReceiptOnly, _) => 8,
        (ChargeEffect::Add, _) => 9,
        (ChargeEffect::Earn, _) => 10,
        (ChargeEffect::AddAt(_), _) => 11,
        (ChargeEffect::TakeBack, _) => 12,
    }
}

/// Collects the fields that only some decisions and charges have. Each `add` method returns the Lua index at which the
/// new fields begin, or 0 if there was nothing to add.
#[derive(Default)]
struct OptionalScriptArguments<'b> {
    fields: Vec<u64>,
    ban_durations: IndexSet<&'b BanDurations>,
}

impl<'b> OptionalScriptArguments<'b> {
    /// Adds a decision's ticket (its index among the script's keys, and its lifetime) and maximum delay, if any.
    fn add_for_decision(&mut self, ticket: Option<(usize, Duration)>, max_delay: Option<Duration>) -> u64 {
        if ticket.is_none() && max_delay.is_none() {
            return 0;
        }
        let [key, lifetime] = ticket.map_or([0; 2], |(key, lifetime)| [lua_index(key), whole_micros(lifetime)]);
        self.push_fields(&[key, lifetime, max_delay.map_or(Time::NEVER.0, whole_micros)])
    }

    fn add_for_charge(&mut self, charge: &'b Charge, flag_key_index: impl Fn(usize) -> u64) -> u64 {
        let charged_at = charge.effect.time_of_original_charge().map(|time| time.0);
        if charge.ban.is_none() && charge.captcha_pass.is_none() && !charge.needs_receipt && charged_at.is_none() {
            return 0;
        }
        let durations = charge.ban.as_ref().and_then(|ban| ban.durations.as_deref());
        let durations = durations.map_or(0, |durations| lua_index(self.ban_durations.insert_full(durations).0));
        self.push_fields(&[
            charge.ban.as_ref().map_or(0, |ban| flag_key_index(ban.ban_key_index)),
            charge.captcha_pass.map_or(0, |pass| flag_key_index(pass.pass_key_index)),
            charge.captcha_pass.and_then(|pass| pass.grant_for).map_or(0, whole_micros),
            charged_at.unwrap_or(0),
            if charge.needs_receipt { u64::from(charge.plan.0) + 1 } else { 0 },
            durations,
            charge.price_row.0.into(),
        ])
    }

    fn push_fields(&mut self, fields: &[u64]) -> u64 {
        self.fields.extend_from_slice(fields);
        lua_index(self.fields.len() - fields.len())
    }

    fn pack_into(&self, packed: &mut MessagePackWriter) {
        packed.write_list(&self.fields);
        packed.begin_list(self.ban_durations.len());
        for durations in &self.ban_durations {
            packed.begin_list(1 + durations.durations.len());
            packed.write_number(whole_micros(durations.forget_strikes_after));
            for &duration in &durations.durations {
                packed.write_number(if let WaitTime::For(duration) = duration {
                    whole_micros(duration)
                } else {
                    Time::NEVER.0
                });
            }
        }
    }
}

/// Converts a zero-based index to Lua's one-based index.
const fn lua_index(index: usize) -> u64 {
    index as u64 + 1
}
