//! The requests that can destroy what someone else wrote: overwrites, deletions and copies inside the store. No store
//! makes them conditional on the lease, so its holder sends them only through `repo::Fenced`.

use std::sync::Arc;

use bytes::Bytes;

use super::handle::Transfer;
use super::upload::Uploader;
use crate::disk::open_file::OpenFile;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::model::digest;
use crate::model::document::damaged;
use crate::model::limits::MIB;
use crate::model::manifest::Checksums;
use crate::store::{Condition, Etag, Origin, Part};

/// A copy shows no progress until it ends, so one request moves no more than fits a timeout.
pub const COPY_PART_BYTES: u64 = 256 * MIB;

#[derive(Clone)]
pub struct Unfenced {
    transfer: Transfer,
}

impl Unfenced {
    /// clippy.toml forbids this, so each caller says why it needs no lease.
    pub fn new(transfer: &Transfer) -> Self {
        Self { transfer: transfer.clone() }
    }

    pub async fn put(&self, key: &str, bytes: impl Into<Bytes>) -> Result<Etag> {
        self.transfer.write(key, bytes, Condition::Always).await
    }

    /// Replaces the version with this ETag, whoever wrote it.
    pub async fn upload_over(
        &self,
        file: &Arc<OpenFile>,
        key: &str,
        old: Option<&Etag>,
    ) -> Result<(Checksums, Etag)> {
        Uploader::new(&self.transfer).upload_over(file, key, old).await
    }

    /// Like `upload_over`, for a file that begins with the version of this size and ETag.
    pub async fn append(&self, file: &Arc<OpenFile>, key: &str, (size, old): (u64, &Etag)) -> Result<Etag> {
        let (transfer, uploader) = (&self.transfer, Uploader::new(&self.transfer));
        let upload = Arc::new(
            transfer.retry(key, || transfer.store.start_upload(key, Origin::File(file.readers))).await?,
        );
        // No part but the last may be small, so the copied ones are all of one size.
        let copied = digest::blocks(size, size.div_ceil(size.div_ceil(COPY_PART_BYTES).max(1)).max(1));
        let gained = file.size() - size;
        let sent =
            digest::blocks(gained, digest::block_size_for(gained.saturating_mul(2), transfer.block_size));
        let ranges = copied.chain(sent.map(|range| size + range.start..size + range.end));
        let parts = ranges.zip(1..).map(|(range, number)| {
            let (transfer, uploader, upload, file) =
                (transfer.clone(), uploader.clone(), upload.clone(), file.clone());
            async move {
                let (part, is_copied) = (Part { number, range: range.clone() }, range.start < size);
                let permit = transfer
                    .budget
                    .take(if is_copied { 0 } else { range.end - range.start }, transfer.priority)
                    .await;
                match is_copied {
                    true => {
                        transfer
                            .retry(&upload.key, || transfer.store.copy_part(&upload, &part, &upload.key))
                            .await
                    }
                    false => {
                        let hashed = uploader.hash(file, range.clone(), range.end - range.start).await?;
                        uploader.send_part(&hashed, upload, part, permit).await
                    }
                }
            }
        });
        let outcome = async {
            let etags = transfer.each(parts.collect::<Vec<_>>()).await?;
            let condition = transfer.sendable(key, Condition::Matches(old.clone())).await?;
            transfer.retry(key, || transfer.store.finish_upload(&upload, &etags, condition.clone())).await
        };
        let outcome = outcome.await;
        if outcome.is_err() {
            transfer.abandon(&upload).await;
        }
        outcome
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        self.transfer.retry(key, || self.transfer.store.delete(key)).await
    }

    pub async fn delete_all(&self, keys: Vec<String>) -> Result<()> {
        let jobs = keys.into_iter().map(|key| {
            let store = self.clone();
            async move { store.delete(&key).await }
        });
        self.transfer.each(jobs).await.map(drop)
    }

    /// Does nothing where the store cannot list uploads or we may not; a lifecycle rule covers that.
    pub async fn abort_uploads(&self, key: &str) -> Result<()> {
        let uploads =
            self.transfer.retry(key, || self.transfer.store.uploads(key)).await.tolerate(Kind::Refused)?;
        for upload in uploads.iter().flatten() {
            self.transfer
                .retry(key, || self.transfer.store.abort_upload(upload))
                .await
                .tolerate(Kind::Refused)?;
        }
        Ok(())
    }

    /// A source that is absent fails as `Damaged`.
    pub async fn copy(&self, from: &str, to: &str, size: u64) -> Result<Etag> {
        let outcome = if size <= COPY_PART_BYTES {
            let _share = self.transfer.budget.take(0, self.transfer.priority).await;
            self.transfer.retry(to, || self.transfer.store.copy(from, to)).await
        } else {
            self.copy_parts(from, to, size, Condition::Always).await
        };
        self.blame(from, outcome).await
    }

    /// Copies a key that is about to be overwritten to one that must never change. It always goes
    /// in parts: a plain copy that timed out could land later, with what the source holds by then.
    pub async fn preserve(&self, from: &str, to: &str, size: u64) -> Result<()> {
        let outcome = match size {
            0 => self.transfer.write(to, "", Condition::Absent).await,
            _ => self.copy_parts(from, to, size, self.transfer.sendable(to, Condition::Absent).await?).await,
        };
        // It may have lost to its own first try.
        if outcome.is_err() && self.transfer.stat(to).await?.is_some_and(|listed| listed.size == size) {
            return Ok(());
        }
        self.blame(from, outcome).await.map(drop)
    }

    async fn blame(&self, from: &str, outcome: Result<Etag>) -> Result<Etag> {
        match outcome {
            Err(error) if error.kind == Kind::Missing => Err(match self.transfer.stat(from).await? {
                None => damaged(&self.transfer.url.place(from), "it is missing"),
                Some(_) => error.with_kind(Kind::Unreachable),
            }),
            outcome => outcome,
        }
    }

    async fn copy_parts(&self, from: &str, to: &str, size: u64, condition: Condition) -> Result<Etag> {
        let upload = Arc::new(
            self.transfer.retry(to, || self.transfer.store.start_upload(to, Origin::Key(from))).await?,
        );
        let parts = digest::blocks(size, digest::block_size_for(size, COPY_PART_BYTES)).zip(1..).map(
            |(range, number)| {
                let (transfer, upload, from, part) =
                    (self.transfer.clone(), upload.clone(), from.to_owned(), Part { number, range });
                async move {
                    let _share = transfer.budget.take(0, transfer.priority).await;
                    transfer.retry(&upload.key, || transfer.store.copy_part(&upload, &part, &from)).await
                }
            },
        );
        let outcome: Result<Etag, Error> = async {
            let etags = self.transfer.each(parts).await?;
            self.transfer
                .retry(to, || self.transfer.store.finish_upload(&upload, &etags, condition.clone()))
                .await
        }
        .await;
        if outcome.is_err() {
            self.transfer.abandon(&upload).await;
        }
        outcome
    }
}
