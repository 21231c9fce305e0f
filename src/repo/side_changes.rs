//! Reads and writes the list of the side files that were written last. It needs no lease. A writer that cannot add to it
//! starts it again, so no change goes untold.

use super::prefix::Repo;
use crate::error::{Kind, Result, Tolerate};
use crate::model::side_changes::{SideChange, SideChanges};
use crate::model::{document, keys, limits};
use crate::store::Etag;
use crate::transfer::{Fetched, Unfenced};

/// After losing this many races in a row, a writer has the followers list instead.
const TRIES: usize = 5;

/// The list as it was last read or written.
#[derive(Clone, Default)]
pub struct SideChangesVersion {
    pub changes: SideChanges,
    etag: Option<Etag>,
}

impl SideChangesVersion {
    /// One conditional request. A list that is damaged reads as one that has been started again.
    pub async fn refreshed(&self, repo: &Repo) -> Result<Self> {
        let fetched = repo.transfer.fetch(keys::SIDE_CHANGES, limits::INDEX_BYTES, self.etag.as_ref());
        Ok(match fetched.await.tolerate(Kind::Damaged)? {
            Some(Fetched::Unchanged) => self.clone(),
            Some(Fetched::Absent) => Self::default(),
            Some(Fetched::Found(bytes, etag)) => {
                let changes = document::decode_sealed(&bytes, keys::SIDE_CHANGES)
                    .unwrap_or_else(|_| SideChanges::anew());
                Self { changes, etag: Some(etag) }
            }
            None => Self { changes: SideChanges::anew(), etag: None },
        })
    }

    pub async fn add(&mut self, repo: &Repo, added: &[SideChange]) -> Result<()> {
        for _ in 0..TRIES {
            let changes = self.changes.clone().with(added);
            let written = repo.transfer.swap(
                keys::SIDE_CHANGES,
                document::encode_sealed(&changes)?,
                self.etag.as_ref(),
            );
            match written.await.tolerate(Kind::Conflict)? {
                Some(etag) => {
                    *self = Self { changes, etag: Some(etag) };
                    return Ok(());
                }
                None => *self = self.refreshed(repo).await?,
            }
        }
        let changes = SideChanges::anew();
        #[expect(
            clippy::disallowed_methods,
            reason = "whatever it replaces, the followers list and so miss nothing"
        )]
        let etag =
            Unfenced::new(&repo.transfer).put(keys::SIDE_CHANGES, document::encode_sealed(&changes)?).await?;
        *self = Self { changes, etag: Some(etag) };
        Ok(())
    }
}
