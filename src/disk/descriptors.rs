//! Divides the limit on open files, so that a low one slows us down and fails nothing.

use nix::sys::resource::{Resource, getrlimit};

/// macOS's default, the lowest in use.
const UNKNOWN_LIMIT: u64 = 256;
/// The standard streams, the runtime, signals, file events, and each sync's lock, socket and small requests.
const FIXED: usize = 24;
/// A transfer to a `file://` store has its source, its draft, the store's lock and a folder open.
const PER_TRANSFER: usize = 4;
/// The upload under way, the next, and one that is being found; with deltas, a base and its successor too.
const HELD_CHECKPOINTS: usize = 5;

fn usable() -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(UNKNOWN_LIMIT, |(soft, _)| soft);
    usize::try_from(limit).unwrap_or(usize::MAX).saturating_sub(FIXED)
}

/// How many files of one checkpoint may be held open.
pub fn per_checkpoint() -> usize {
    usable() / 2 / HELD_CHECKPOINTS
}

/// How many files the process may be sending or receiving at once.
pub fn transfers() -> usize {
    usable() / 2 / PER_TRANSFER
}
