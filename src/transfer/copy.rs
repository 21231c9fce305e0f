//! Copies inside the store, so that no byte crosses the link twice.

use std::sync::Arc;

use super::Transfer;
use crate::error::{Error, Kind, Result};
use crate::model::digest;
use crate::model::document::damaged;
use crate::model::limits::MIB;
use crate::store::{Condition, Etag, Origin, Part};

/// A copy shows no progress until it ends, so one request moves no more than fits a timeout.
const COPY_PART_BYTES: u64 = 256 * MIB;

impl Transfer {
    /// A source that is absent fails as `Damaged`.
    pub async fn copy(&self, from: &str, to: &str, size: u64) -> Result<Etag> {
        let outcome = if size <= COPY_PART_BYTES {
            let _share = self.budget.take(0, self.priority).await;
            self.retry(to, || self.store.copy(from, to)).await
        } else {
            self.copy_parts(from, to, size, Condition::Always).await
        };
        self.blame(from, outcome).await
    }

    /// Copies a key that is about to be overwritten to one that must never change. It always goes
    /// in parts: a plain copy that timed out could land later, with what the source holds by then.
    pub async fn preserve(&self, from: &str, to: &str, size: u64) -> Result<()> {
        let outcome = match size {
            0 => self.write(to, "", Condition::Absent).await,
            _ => self.copy_parts(from, to, size, self.sendable(to, Condition::Absent).await?).await,
        };
        // It may have lost to its own first try.
        if outcome.is_err() && self.stat(to).await?.is_some_and(|listed| listed.size == size) {
            return Ok(());
        }
        self.blame(from, outcome).await.map(drop)
    }

    async fn blame(&self, from: &str, outcome: Result<Etag>) -> Result<Etag> {
        match outcome {
            Err(error) if error.kind == Kind::Missing => Err(match self.stat(from).await? {
                None => damaged(&self.url.place(from), "it is missing"),
                Some(_) => error.with_kind(Kind::Unreachable),
            }),
            outcome => outcome,
        }
    }

    async fn copy_parts(&self, from: &str, to: &str, size: u64, condition: Condition) -> Result<Etag> {
        let upload = Arc::new(self.retry(to, || self.store.start_upload(to, Origin::Key(from))).await?);
        let parts = digest::blocks(size, digest::block_size_for(size, COPY_PART_BYTES)).zip(1..).map(
            |(range, number)| {
                let (transfer, upload, from, part) =
                    (self.clone(), upload.clone(), from.to_owned(), Part { number, range });
                async move {
                    let _share = transfer.budget.take(0, transfer.priority).await;
                    transfer.retry(&upload.key, || transfer.store.copy_part(&upload, &part, &from)).await
                }
            },
        );
        let outcome: Result<Etag, Error> = async {
            let etags = self.each(parts).await?;
            self.retry(to, || self.store.finish_upload(&upload, &etags, condition.clone())).await
        }
        .await;
        if outcome.is_err() {
            self.abandon(&upload).await;
        }
        outcome
    }
}
