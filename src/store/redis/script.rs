//! The Lua scripts, joined from their files.

use std::sync::LazyLock;

pub struct Script {
    pub source: &'static str,
    pub hash: String,
}

/// The first line makes Redis refuse the whole script while it is full or read-only.
macro_rules! script {
    ($($file:ident)*) => {
        LazyLock::new(|| {
            let source = concat!("#!lua\n", $(include_str!(concat!("lua/", stringify!($file), ".lua"))),*);
            Script { source, hash: redis::Script::new(source).get_hash().into() }
        })
    };
}

pub static BATCH: LazyLock<Script> = script!(numbers fixed sliding concurrent rate distinct mark batch);
pub static RENEW: LazyLock<Script> = script!(numbers sliding concurrent renew);
