//! Records from when until when a publisher last watched a trainer here. A file that changed at any other time may be the
//! user's own. Losing the record only means that files stay in `aside/`.

use std::fs::{self, File};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use super::state_dir::StateDir;
use super::{durable, scan};
use crate::model::time;

/// It holds the start, and its mtime is the end.
const FILE: &str = "watched";

pub fn begin(state: &StateDir) {
    let _ = durable::replace(&state.path.join(FILE), time::now_nanos().to_string().as_bytes());
}

/// Moves the end to this long from now, which is when we will next be here unless we are killed.
pub fn end_in(state: &StateDir, time: Duration) {
    let _ = File::open(state.path.join(FILE)).and_then(|file| file.set_modified(SystemTime::now() + time));
}

/// Moves an end that is still to come to now.
pub fn end_by_now(state: &StateDir) {
    if span(state).is_none_or(|span| span.end > time::now_nanos()) {
        end_in(state, Duration::ZERO);
    }
}

/// From when until when a trainer was last watched here, by the wall clock.
pub fn span(state: &StateDir) -> Option<Range<i64>> {
    let path = state.path.join(FILE);
    let end_ns = scan::stamp(&fs::metadata(&path).ok()?).mtime_ns;
    Some(fs::read_to_string(&path).ok()?.parse().ok()?..end_ns)
}
