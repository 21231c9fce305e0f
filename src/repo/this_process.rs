//! How this process names itself in a lease or a rank's claim.

use std::time::Duration;

use crate::model::head::Holder;
use crate::model::time::Timestamp;

pub fn holder(id: &str, ttl: Duration) -> Holder {
    let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let (pid, ttl_ms) = (std::process::id(), ttl.as_millis() as u64);
    Holder { id: id.into(), host, pid, ttl_ms, renewed: Timestamp::now(), alarm: None }
}
