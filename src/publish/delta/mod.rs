//! `--delta`: commits each save as its difference from the one before, ahead of its full copy.

pub mod base;
pub mod chain;
pub mod plan;
