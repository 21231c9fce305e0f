//! Uploads a pinned file to a key that must be free, or hold a known version. The file is checked after each block is
//! hashed, and the store checks that hash, so an object is always one version of its file.

use std::sync::Arc;

use futures::future::{join, try_join};

use super::attempts::PART_PATIENCE;
use super::budget::Permit;
use super::download::Downloader;
use super::handle::Transfer;
use super::known_blocks::KnownBlocks;
use super::window::Way;
use crate::disk::blocking;
use crate::disk::open_file::OpenFile;
use crate::error::{Error, Kind, Result};
use crate::model::digest::{self, Digest};
use crate::model::manifest::Checksums;
use crate::store::{Condition, Etag, MultipartUpload, Origin, Part, Payload};

enum Destination {
    Whole(String, Condition),
    Part(Arc<MultipartUpload>, Part),
}

#[derive(Clone)]
pub struct Uploader {
    transfer: Transfer,
    in_store: Arc<KnownBlocks<String>>,
}

impl Uploader {
    pub fn new(transfer: &Transfer) -> Self {
        Self::reusing(transfer, KnownBlocks::default())
    }

    pub fn reusing(transfer: &Transfer, in_store: KnownBlocks<String>) -> Self {
        Self { transfer: transfer.clone(), in_store: Arc::new(in_store) }
    }

    /// Fails as `Conflict` if the key holds other bytes. One that holds these already is a success,
    /// which covers a retry that lost to itself.
    pub async fn upload(&self, file: &Arc<OpenFile>, key: &str) -> Result<(Checksums, Etag)> {
        self.upload_over(file, key, None).await
    }

    /// Like `upload`, but it replaces the version with this ETag.
    pub(super) async fn upload_over(
        &self,
        file: &Arc<OpenFile>,
        key: &str,
        old: Option<&Etag>,
    ) -> Result<(Checksums, Etag)> {
        let condition = old.cloned().map_or(Condition::Absent, Condition::Matches);
        let (size, block_size) = (file.size(), digest::block_size_for(file.size(), self.transfer.part_size));
        let sent = if size <= block_size {
            self.upload_whole(file, key, block_size, condition).await
        } else {
            self.upload_parts(file, key, block_size, condition).await
        };
        let error = match sent {
            Ok((sha256, etag)) => return Ok((Checksums { size, block_size, sha256 }, etag)),
            Err(error) if matches!(error.kind, Kind::Conflict | Kind::Missing | Kind::Refused) => error,
            Err(error) => return Err(error),
        };
        // Stores differ in how they refuse to finish an upload for the second time.
        let present = match (self.transfer.stat(key).await, error.kind) {
            (Ok(Some(present)), _) => present,
            (_, Kind::Refused) => return Err(error),
            (Ok(None), Kind::Conflict) if old.is_some() => return Err(error),
            (absent, _) => return absent.and(Err(error.with_kind(Kind::Unreachable))),
        };
        if let Some(sums) = Downloader::new(&self.transfer).equals(file, &present).await? {
            return Ok((sums, present.etag));
        }
        Err(if error.kind == Kind::Refused { error } else { error.with_kind(Kind::Conflict) })
    }

    async fn upload_whole(
        &self,
        file: &Arc<OpenFile>,
        key: &str,
        block_size: u64,
        condition: Condition,
    ) -> Result<(Vec<Digest>, Etag)> {
        let permit = self.transfer.budget.take(file.size(), self.transfer.priority).await;
        let payload = Payload::from_file(file.clone(), 0..file.size()).await?;
        // Only a part's copy can be checked before it takes the key.
        if self.in_store.find(0, payload.sha256).is_some() {
            drop((permit, payload));
            return self.upload_parts(file, key, block_size, condition).await;
        }
        let destination = Destination::Whole(key.into(), self.transfer.sendable(key, condition).await?);
        let etag = self.send(file, &payload, destination, permit).await?;
        Ok(((file.size() > 0).then_some(payload.sha256).into_iter().collect(), etag))
    }

    async fn upload_parts(
        &self,
        file: &Arc<OpenFile>,
        key: &str,
        block_size: u64,
        condition: Condition,
    ) -> Result<(Vec<Digest>, Etag)> {
        let (present, upload) = join(
            self.transfer.stat(key),
            self.transfer.retry(key, || self.transfer.store.start_upload(key, Origin::File(file.readers))),
        )
        .await;
        let upload = Arc::new(upload?);
        let part = |index: usize, range, permit| {
            let part = Part { number: index as u32 + 1, range };
            self.clone().upload_part(file.clone(), upload.clone(), part, permit)
        };
        let outcome = async {
            // The store judges the condition only at the end, when all the bytes have been sent.
            condition.check(present?.map(|listed| listed.etag).as_ref(), &self.transfer.url.place(key))?;
            let (sha256, etags): (Vec<_>, Vec<_>) =
                self.transfer.each_block(file.size(), block_size, part).await?.into_iter().unzip();
            let condition = self.transfer.sendable(key, condition).await?;
            Ok((
                sha256,
                self.transfer
                    .retry(key, || self.transfer.store.finish_upload(&upload, &etags, condition.clone()))
                    .await?,
            ))
        };
        let outcome = outcome.await;
        if outcome.is_err() {
            self.transfer.abandon(&upload).await;
        }
        outcome
    }

    pub(super) async fn upload_part(
        self,
        file: Arc<OpenFile>,
        upload: Arc<MultipartUpload>,
        part: Part,
        permit: Permit,
    ) -> Result<(Digest, Etag)> {
        let payload = Payload::from_file(file.clone(), part.range.clone()).await?;
        if let Some(donor) = self.in_store.find(part.range.start, payload.sha256) {
            match self.copy_known_part(&file, &upload, &part, &donor).await {
                Ok(etag) => {
                    self.transfer.meter.advance(payload.size);
                    self.transfer.vitals.reused_bytes.add(payload.size);
                    return Ok((payload.sha256, etag));
                }
                Err(error) if error.kind == Kind::Changed => return Err(error),
                Err(error) if self.in_store.withdraw() => {
                    tracing::info!("sending unchanged blocks again: {error}")
                }
                Err(_) => {}
            }
        }
        Ok((payload.sha256, self.send(&file, &payload, Destination::Part(upload, part), permit).await?))
    }

    /// The donor may be damaged, and would pass that on to every later commit. So the store's MD5 of the copy
    /// must be that of our own bytes.
    async fn copy_known_part(
        &self,
        file: &Arc<OpenFile>,
        upload: &MultipartUpload,
        part: &Part,
        donor: &str,
    ) -> Result<Etag> {
        let (file, range) = (file.clone(), part.range.clone());
        let md5 = blocking(move || file.md5(range).and_then(|md5| file.check().map(|()| md5)));
        let (md5, etag) = try_join(
            md5,
            self.transfer.retry(&upload.key, || self.transfer.store.copy_part(upload, part, donor)),
        )
        .await?;
        if etag.eq_ignore_ascii_case(&md5) {
            return Ok(etag);
        }
        let message = format!(
            "a part copied from {} has another MD5; it is damaged, or encrypted with KMS",
            self.transfer.url.place(donor)
        );
        Err(Error::new(Kind::Damaged, message))
    }

    async fn send(
        &self,
        file: &OpenFile,
        payload: &Payload,
        to: Destination,
        mut permit: Permit,
    ) -> Result<Etag> {
        permit.begin(Way::Up, payload.size).await;
        let (key, patience) = match &to {
            Destination::Whole(key, _) => (key, std::time::Duration::ZERO),
            Destination::Part(upload, _) => (&upload.key, PART_PATIENCE),
        };
        let (store, to) = (&self.transfer.store, &to);
        let sent = self.transfer.retry_watched(key, patience, |dog| async move {
            file.check()?;
            let payload = payload.reporting_to(dog.moved.clone());
            let outcome = match to {
                Destination::Whole(key, condition) => {
                    dog.guard(store.put(key, payload, condition.clone())).await
                }
                Destination::Part(upload, part) => dog.guard(store.put_part(upload, part, payload)).await,
            };
            // A store that refuses bytes which changed under us is not at fault.
            outcome.or_else(|error| file.check().and(Err(error)))
        });
        let etag = sent.await?;
        self.transfer.meter.advance(payload.size);
        self.transfer.vitals.uploaded_bytes.add(payload.size);
        permit.end(Way::Up, payload.size);
        Ok(etag)
    }
}
