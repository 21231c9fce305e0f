//! Holds back work until a step that must come before it is done.

use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub struct GoAhead(CancellationToken);

impl GoAhead {
    pub fn give(&self) {
        self.0.cancel();
    }

    pub async fn given(&self) {
        self.0.cancelled().await;
    }
}
