//! What is remembered of a save between two surveys.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::model::habits::Makeup;
use crate::model::node::Stamp;
use crate::model::path::RelPath;

pub type Stamps = BTreeMap<RelPath, Stamp>;

/// When each of a line's latest saves was begun, by step.
pub type Begun = BTreeMap<u64, i64>;

/// The fullest that a numbered save has been seen, which rotation may have taken since.
#[derive(Clone, Default)]
pub struct SeenSave {
    pub makeup: Makeup,
    pub stamps: Stamps,
    /// When it was begun, if we watched that.
    pub begun_ns: Option<i64>,
    pub ended_ns: i64,
    /// Why it could not have been whole when it was last seen to grow.
    pub fault: Option<String>,
}

/// Since when a checkpoint's weights have been as they are, and how much of that time its trainer is known to have lived.
pub struct Rest {
    pub times_ns: (i64, i64),
    pub since: Instant,
    pub outlived: Duration,
}
