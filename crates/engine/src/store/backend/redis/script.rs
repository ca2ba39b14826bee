//! Assembles the Lua scripts from their source files and hashes them.

use std::sync::LazyLock;

/// Holds a Lua script's source, and the SHA-1 hash by which `EVALSHA` calls it.
pub struct LuaScript {
    pub source: String,
    pub hash: String,
}

impl LuaScript {
    /// Creates a script with the given Redis script flags. `body` may call the functions of `lua/clock.lua`.
    pub fn new(flags: &[&str], body: &str) -> Self {
        let flags = if flags.is_empty() { String::new() } else { format!(" flags={}", flags.join(",")) };
        let source = format!("#!lua{flags}\n{}{body}", include_str!("lua/clock.lua"));
        Self { hash: redis::Script::new(&source).get_hash().into(), source }
    }
}

/// Builds a [`LuaScript`] from the named files in the `lua` directory next to the calling file.
///
/// By default Redis refuses the whole script while it is out of memory or read-only. With the prefix `allow_oom:` the
/// script also runs while Redis is out of memory, which suits scripts that read, free memory or write a bounded amount.
#[macro_export]
macro_rules! join_lua {
    (allow_oom: $($file:ident)*) => { $crate::join_lua!(["allow-oom"], $($file)*) };
    ($($file:ident)*) => { $crate::join_lua!([], $($file)*) };
    ($flags:expr, $($file:ident)*) => {
        std::sync::LazyLock::new(|| $crate::store::LuaScript::new(&$flags, concat!($(include_str!(concat!("lua/", stringify!($file), ".lua"))),*)))
    };
}

pub static RENEW_TICKET_SCRIPT: LazyLock<LuaScript> =
    join_lua!(allow_oom: common lists sliding concurrent renew_ticket);
pub static REDEEM_TICKET_SCRIPT: LazyLock<LuaScript> = join_lua!(allow_oom: redeem_ticket);
pub static HEARTBEAT_SCRIPT: LazyLock<LuaScript> = join_lua!(allow_oom: heartbeat);
pub static COMPARE_AND_SET_SCRIPT: LazyLock<LuaScript> = join_lua!(allow_oom: compare_and_set);
pub static CHANGE_OVERRIDES_SCRIPT: LazyLock<LuaScript> = join_lua!(allow_oom: change_overrides);
pub static ADD_OVERRIDES_SCRIPT: LazyLock<LuaScript> = join_lua!(change_overrides);
pub static READ_OVERRIDES_SCRIPT: LazyLock<LuaScript> = join_lua!(["no-writes"], read_overrides);
pub static READ_OVERRIDE_LOG_SCRIPT: LazyLock<LuaScript> = join_lua!(["no-writes"], read_override_log);
