//! Tests plans, overrides, credits and usage.

mod balances;
mod credits;
mod history;
mod overrides;
mod read_token;
mod responses;
mod secret_change;
mod starter;
mod usage;
