//! What can become of a checkpoint that the leader takes up, short of a failure.

use tokio::time::Instant;

use crate::error::Error;

pub enum SaveOutcome {
    Done,
    /// Why it is no complete save after all.
    Incomplete(String),
    /// It is stored, and no run would resume from it, for this reason.
    Pending(String),
    /// It would put other bytes under a write-once key.
    Refused(Error),
    /// A newer checkpoint took its place when time was short, or before it could send followers back.
    Overtaken,
    /// Another node's share has been lacking since then, and may yet come.
    Awaiting {
        why: String,
        since: Instant,
    },
}
