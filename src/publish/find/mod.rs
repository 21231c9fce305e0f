//! Finds the checkpoints in the directory, judges whether each is complete, and holds on to the newest.

pub mod attach;
pub mod completeness;
pub mod departures;
pub mod explain;
pub mod inspector;
pub mod moments;
pub mod no_checkpoint;
pub mod pin;
pub mod recorder;
pub mod remarks;
pub mod scanner;
pub mod scans;
pub mod share;
mod spared;
mod spot_check;
mod state_history;
mod strays;
pub mod versions;
