//! The one Lua script, joined from its files.

use std::sync::LazyLock;

use redis::Script;

/// The first line makes Redis refuse the whole script while it is full or read-only.
pub const SCRIPT: &str = concat!(
    "#!lua\n",
    include_str!("lua/numbers.lua"),
    include_str!("lua/fixed.lua"),
    include_str!("lua/sliding.lua"),
    include_str!("lua/rate.lua"),
    include_str!("lua/distinct.lua"),
    include_str!("lua/mark.lua"),
    include_str!("lua/batch.lua"),
);

pub static SCRIPT_HASH: LazyLock<String> = LazyLock::new(|| Script::new(SCRIPT).get_hash().to_owned());
