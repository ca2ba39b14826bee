//! Reads the options that say where a limit's counters are stored, and what happens when the store is unreachable.

use super::{node::YamlNode, options::LimitOptions, quantities};
use crate::{
    policy::{Diagnostic, Limit, OverLimitAction},
    store::{CounterPlacement, OnStoreError},
};

pub fn read_on_store_error(options: &LimitOptions<'_, '_, '_>, counts_money: bool) -> Result<OnStoreError, Diagnostic> {
    use OnStoreError::{Allow, Deny, Error, Local};
    let modes = [("local", Local), ("allow", Allow), ("deny", Deny), ("error", Error)];
    Ok(options.read("on_store_error", |node| node.read_choice(&modes))?.unwrap_or(if counts_money {
        Deny
    } else {
        Local
    }))
}

pub fn read_counter_placement(
    options: &LimitOptions<'_, '_, '_>,
    limit: &Limit,
) -> Result<CounterPlacement, Diagnostic> {
    let scope = options.read("scope", |node| {
        node.read_choice(&[("global", CounterPlacement::Home), ("region", CounterPlacement::Region)])
    })?;
    // A lease lets an instance spend part of a limit locally, so it is ruled out where all must see one exact count.
    let can_be_leased = limit.numbers.algorithm.is_fixed_window()
        && limit.plans.is_none()
        && !limit.is_retained()
        && matches!(limit.action, OverLimitAction::Reject | OverLimitAction::Tag)
        && !limit.counts_refused_attempts
        && limit.settlement.as_ref().is_none_or(|settlement| settlement.reset_on.is_empty())
        && scope != Some(CounterPlacement::Region);
    let read_lease_size = |node: &YamlNode| match quantities::read_amount(node, limit.unit)? {
        0 => Err(node.error("a lease cannot be empty", "make it what an instance spends in a second or two")),
        size => Ok(CounterPlacement::Leased(size)),
    };
    let lease = if can_be_leased { options.read("lease", read_lease_size)? } else { None };
    Ok(lease.or(scope).unwrap_or_default())
}

pub fn read_required_replicas(options: &LimitOptions<'_, '_, '_>) -> Result<u8, Diagnostic> {
    let read = |node: &YamlNode| {
        u8::try_from(quantities::read_count(node)?)
            .map_err(|_| node.error("no Redis has this many replicas", "one is usual"))
    };
    Ok(options.read("wait_for_replicas", read)?.unwrap_or(0))
}
