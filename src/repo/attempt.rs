//! An attempt is announced before it uploads anything, so that whoever holds the lease after a crash
//! can tell its leftovers from keys that someone else wrote.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::prefix::Repo;
use crate::error::{Kind, Result, Tolerate};
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::keys::{self, Name};
use crate::model::path::RelPath;
use crate::model::{document, limits};
use crate::transfer::Unfenced;

#[derive(Clone, Serialize, Deserialize)]
pub struct Attempt {
    pub id: CommitId,
    pub name: String,
    pub step: Option<u64>,
    /// The plain keys that it may write.
    pub plain: Vec<RelPath>,
    /// The keys that it may leave an unfinished multipart upload to.
    pub large: Vec<String>,
}

impl Attempt {
    pub fn new(name: &str, step: Option<u64>) -> Self {
        Self { id: CommitId::unique(), name: name.into(), step, plain: Vec::new(), large: Vec::new() }
    }

    /// A delta writes no plain key, so its attempt names no checkpoint.
    pub fn for_delta() -> Self {
        Self::new(keys::PRIVATE, Some(0))
    }

    pub fn blob(&self, index: usize) -> Name {
        Name::blob(&self.id, index)
    }
}

/// It needs no lease, since it only marks keys as ours to collect. One who has lost the lease announces again, in case
/// the new holder has swept the record before the last upload landed.
#[expect(clippy::disallowed_methods, reason = "the key is the attempt's own")]
pub async fn announce(repo: &Repo, attempt: &Attempt) -> Result<()> {
    Unfenced::new(&repo.transfer)
        .put(&keys::attempt(&attempt.id), document::encode_sealed(attempt)?)
        .await
        .map(drop)
}

/// The attempts that have failed, and those of deltas that have left `head`. No upload may be under way.
pub async fn unfinished(repo: &Repo, head: &Head) -> Result<Vec<Attempt>> {
    let mut attempts = Vec::new();
    let in_use: BTreeSet<_> = head.deltas.iter().map(|delta| keys::attempt(&delta.commit.id)).collect();
    for listed in
        repo.transfer.list(keys::ATTEMPTS).await?.into_iter().filter(|listed| !in_use.contains(&listed.key))
    {
        let read = repo.read_document::<Attempt>(&listed.key, None, limits::MANIFEST_BYTES).await;
        attempts
            .extend(read.tolerate(Kind::Damaged)?.filter(|attempt| keys::attempt(&attempt.id) == listed.key));
    }
    Ok(attempts)
}
