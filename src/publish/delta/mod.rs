//! `--delta`: commits each save as its difference from the one before, ahead of its full copy.

mod base;
pub mod chain;
mod plan;
