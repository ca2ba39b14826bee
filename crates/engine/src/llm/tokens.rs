//! Defines the kinds of token, which have different prices.

use std::ops::{Index, IndexMut};

/// Each token is of exactly one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// These are the prompt's tokens that were neither read from the provider's cache nor written to it.
    Input,
    CachedInput,
    CacheWrite,
    /// These are the generated tokens, hidden reasoning included.
    Output,
}

impl TokenKind {
    pub const ALL: [Self; 4] = [Self::Input, Self::CachedInput, Self::CacheWrite, Self::Output];

    /// Returns the name that prices, reported usage and metrics share.
    pub fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::CachedInput => "cached_input",
            Self::CacheWrite => "cache_write",
            Self::Output => "output",
        }
    }
}

/// Holds a count or a price for each kind of token, in the order of [`TokenKind::ALL`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerTokenKind(pub [u64; TokenKind::ALL.len()]);

impl PerTokenKind {
    pub fn uncached(input: u64, output: u64) -> Self {
        Self([input, 0, 0, output])
    }

    pub fn prompt_total(self) -> u64 {
        let [input, cached_input, cache_write, _] = self.0;
        input.saturating_add(cached_input).saturating_add(cache_write)
    }
}

impl Index<TokenKind> for PerTokenKind {
    type Output = u64;

    fn index(&self, kind: TokenKind) -> &u64 {
        &self.0[kind as usize]
    }
}

impl IndexMut<TokenKind> for PerTokenKind {
    fn index_mut(&mut self, kind: TokenKind) -> &mut u64 {
        &mut self.0[kind as usize]
    }
}
