//! The admin API's request and response bodies, which the server and the CLI share.
//!
//! The field names are the JSON keys that `docs/openapi.yaml` describes. Durations are whole seconds, and private
//! values in keys are masked.

mod bans;
mod budgets;
mod clients;
mod credits;
mod customer;
mod dead_letters;
mod explain;
mod fleet;
mod history;
mod messages;
mod overrides;
mod policy;
mod search;
mod status;
mod usage;

use serde::Deserialize;

pub use self::{
    bans::*, budgets::*, clients::*, credits::*, customer::*, dead_letters::*, explain::*, fleet::*, history::*,
    messages::*, overrides::*, policy::*, search::*, status::*, usage::*,
};

/// Holds the part of an error response that the CLI prints.
#[derive(Deserialize)]
pub struct ErrorResponse {
    pub message: String,
}
