//! Tests plans, overrides, credits and usage.

mod starter;
