//! A checkpoint may come twice, as a delta and as its full copy. A follower installs it once, by whichever it can get.

use super::Follower;
use crate::disk::ledger::Held;
use crate::error::Result;
use crate::repo::Latest;

impl Follower {
    /// The full copy of a delta that is installed is no news, but pins go by its id.
    pub(super) async fn note_full_copies(&mut self, latest: &Latest) -> Result<()> {
        if let Some(source) = self.mirrored.as_mut().and_then(|mirrored| mirrored.source.as_mut()) {
            *source = latest.full_copies.get(source).unwrap_or(source).clone();
        }
        let news = |held: &Held| latest.full_copies.get(&held.commit).filter(|full| !held.is(full)).cloned();
        if self.state.ledger().held.iter().all(|held| news(held).is_none()) {
            return Ok(());
        }
        self.state
            .record(|ledger| {
                ledger.held.iter_mut().for_each(|held| held.full = news(held).or(held.full.take()))
            })
            .await
    }

    /// What to install first once a delta has failed: it may be damaged, or pruned sooner than we can fetch it.
    pub(super) fn full_before(&self, latest: &Latest) -> Option<Latest> {
        let ledger = self.state.ledger();
        let full = latest.source.as_ref()?.full_before(|id| ledger.continues_from(id))?;
        Some(Latest { source: Some(full), ..latest.clone() })
    }
}
