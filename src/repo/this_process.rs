//! How this process names itself in a lease, a rank's claim or a tag's history.

use std::time::Duration;

use crate::model::head::Holder;
use crate::model::time::Timestamp;

pub fn host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn holder(id: &str, ttl: Duration) -> Holder {
    let (pid, ttl_ms) = (std::process::id(), ttl.as_millis() as u64);
    Holder {
        id: id.into(),
        host: host(),
        pid,
        ttl_ms,
        renewed: Timestamp::now(),
        alarm: None,
        uploading: None,
    }
}
