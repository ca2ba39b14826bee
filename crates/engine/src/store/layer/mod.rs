//! Layers are stores that wrap another store and add one behaviour to it. `store::builder` gives their order.

pub mod balance_transfer;
pub mod deny_cache;
pub mod fallback;
pub mod lease;
pub mod legacy_bans;
pub mod partitioned;
pub mod secret_rotation;
