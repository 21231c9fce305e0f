//! One prefix, as anyone may read it: head, manifests and the other documents.

use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::integrations::Integrations;
use super::lock_key::LockKey;
use crate::config::{Settings, StoreUrl};
use crate::disk::blocking;
use crate::error::{Error, Kind, Result};
use crate::model::commit::Commit;
use crate::model::digest::Digest;
use crate::model::document::{self, Link, damaged};
use crate::model::head::Head;
use crate::model::id::{self, CommitId};
use crate::model::keys::{self, Name};
use crate::model::limits;
use crate::model::manifest::{Location, Manifest};
use crate::model::path::RelPath;
use crate::model::progress::SentList;
use crate::retry::Retry;
use crate::store::Etag;
use crate::transfer::{Fetched, READS, Transfer, Unfenced};

/// Bytes that look damaged may only have been spoiled on the way.
pub const REREAD: Retry = Retry::AtOnce(&[Kind::Damaged, Kind::Other], READS);

#[derive(Clone)]
pub struct Repo {
    pub transfer: Transfer,
    pub settings: Arc<Settings>,
    pub integrations: Arc<dyn Integrations>,
    /// The prefix's own `.lock`, and then the one at `lock_url`.
    pub(super) lock_keys: Vec<Arc<LockKey>>,
    /// Locked while one is read, so that two readers make one request.
    last_manifest: Arc<tokio::sync::Mutex<Weak<Manifest>>>,
}

impl Repo {
    pub fn new(transfer: Transfer, settings: &Settings, integrations: Arc<dyn Integrations>) -> Self {
        let lock_keys = vec![LockKey::new(transfer.clone())];
        Self {
            transfer,
            settings: Arc::new(settings.clone()),
            integrations,
            lock_keys,
            last_manifest: Arc::default(),
        }
    }

    /// Has the `.lock` of that prefix cover this one too.
    pub fn add_lock(&mut self, transfer: Transfer) {
        self.lock_keys.push(LockKey::new(transfer));
    }

    /// Another run's prefix, read with our settings but for our run id.
    pub async fn other_run(&self, url: &StoreUrl) -> Result<Self> {
        let settings = Settings { run_id: None, ..Settings::clone(&self.settings) };
        Ok(Self::new(self.transfer.to(url, &settings).await?, &settings, self.integrations.clone()))
    }

    /// The same prefix, read without waiting for another program's `.lock` or for quiet.
    pub fn without_waits(&self) -> Self {
        let (stale_lock, settle) = (Duration::ZERO, Duration::ZERO);
        let settings = Settings { stale_lock, settle, run_id: None, ..Settings::clone(&self.settings) };
        Self::new(self.transfer.clone(), &settings, self.integrations.clone())
    }

    /// Makes this prefix take turns with `others` at any `.lock` that they have in common.
    pub fn share_locks_with(&mut self, others: &[Self]) {
        for key in &mut self.lock_keys {
            let mut theirs = others.iter().flat_map(|other| &other.lock_keys);
            if let Some(same) = theirs.find(|other| other.url() == key.url()) {
                *key = same.clone();
            }
        }
    }

    pub fn url(&self) -> &StoreUrl {
        &self.transfer.url
    }

    /// If the settings ask for that, and it is missing.
    pub async fn create_bucket(&self) -> Result<()> {
        if self.settings.create_bucket && self.transfer.create_bucket().await? {
            tracing::info!("created the bucket of {}", self.url());
        }
        Ok(())
    }

    pub async fn head(&self) -> Result<Option<HeadVersion>> {
        self.head_since(None).await
    }

    /// One conditional request, unless head has changed.
    pub async fn head_since(&self, known: Option<&HeadVersion>) -> Result<Option<HeadVersion>> {
        let read = || async {
            Ok(
                match self
                    .transfer
                    .fetch(keys::HEAD, limits::INDEX_BYTES, known.map(|known| &known.etag))
                    .await?
                {
                    Fetched::Absent => None,
                    Fetched::Unchanged => known.cloned(),
                    Fetched::Found(bytes, etag) => Some(HeadVersion {
                        head: document::decode(&bytes, &self.url().place(keys::HEAD))?,
                        etag,
                    }),
                },
            )
        };
        REREAD.run(read).await.map_err(|error| match error.kind {
            Kind::Damaged => error.remedy(
                "restore an earlier version of it, or delete it: the plain files are then read as another program's",
            ),
            _ => error,
        })
    }

    /// The manifest of a full commit.
    pub async fn manifest(&self, commit: &Commit) -> Result<Arc<Manifest>> {
        let manifest = self.delta_manifest(commit).await?;
        if manifest.files().any(|(_, stored)| matches!(stored.at, Location::Patch(_))) {
            return Err(damaged(
                &self.url().place(&keys::manifest(&commit.id)),
                "it has a patch, and no base",
            ));
        }
        Ok(manifest)
    }

    /// Like `manifest`, with no request while the last one that this gave is still in use. So it does not show that the
    /// store still has it.
    pub async fn shared_manifest(&self, commit: &Commit) -> Result<Arc<Manifest>> {
        let mut last = self.last_manifest.lock().await;
        match last.upgrade().filter(|last| last.id == commit.id && last.evidence == commit.evidence) {
            Some(known) => Ok(known),
            None => self.manifest(commit).await.inspect(|manifest| *last = Arc::downgrade(manifest)),
        }
    }

    /// The manifest of a commit that may be a delta.
    pub async fn delta_manifest(&self, commit: &Commit) -> Result<Arc<Manifest>> {
        let key = keys::manifest(&commit.id);
        let manifest: Manifest =
            self.read_document(&key, Some(commit.manifest_sha256), limits::MANIFEST_BYTES).await?;
        let is_as_listed =
            manifest.id == commit.id && manifest.name == commit.name && manifest.step == commit.step;
        let verdict =
            if is_as_listed { manifest.validate() } else { Err("it describes another commit".into()) };
        verdict.map_err(|fault| damaged(&self.url().place(&key), &fault))?;
        Ok(Arc::new(Manifest { evidence: commit.evidence.clone(), ..manifest }))
    }

    /// `None` if it is gone, as it is once its upload has ended.
    pub async fn sent_list(&self, key: &str) -> Result<Option<SentList>> {
        let Some(bytes) = self.transfer.read(key, limits::MANIFEST_BYTES).await? else { return Ok(None) };
        let place = self.url().place(key);
        blocking(move || document::decode_sealed(&bytes, &place)).await.map(Some)
    }

    /// No hash covers it, so it serves only as a hint.
    pub async fn unchecked_manifest(&self, id: &CommitId) -> Option<Manifest> {
        let bytes = self.transfer.read(&keys::manifest(id), limits::MANIFEST_BYTES).await.ok()??;
        let manifest: Manifest = blocking(move || document::decode(&bytes, "a manifest")).await.ok()?;
        manifest.validate().ok().map(|()| manifest)
    }

    /// Fails as `Damaged` if the document is absent.
    pub(super) async fn read_document<T: DeserializeOwned + Send + 'static>(
        &self,
        key: &str,
        sha256: Option<Digest>,
        limit: u64,
    ) -> Result<T> {
        REREAD
            .run(|| async {
                let place = self.url().place(key);
                let bytes =
                    self.transfer.read(key, limit).await?.ok_or_else(|| damaged(&place, "it is missing"))?;
                blocking(move || match sha256 {
                    Some(expected) if Digest::of(&bytes) != expected => {
                        Err(damaged(&place, "it does not match its SHA-256"))
                    }
                    _ => document::decode(&bytes, &place),
                })
                .await
            })
            .await
    }

    #[expect(clippy::disallowed_methods, reason = "the key is new")]
    pub(super) async fn write_linked(&self, purpose: &'static str, body: &impl Serialize) -> Result<Link> {
        let (name, bytes) = (Name::unique(purpose), document::encode(body)?);
        let sha256 = Digest::of(&bytes);
        Unfenced::new(&self.transfer).put(&name.document_key(), bytes).await?;
        Ok(Link { name, sha256 })
    }

    /// Writes head over `base`, and returns what head then is: ours if it has our token. A retry
    /// may lose to its own first try, so a refusal proves nothing until head is read back.
    pub(super) async fn swap(
        &self,
        base: Option<&HeadVersion>,
        head: &mut Head,
    ) -> Result<Option<HeadVersion>> {
        head.token = id::token();
        match self
            .transfer
            .swap(keys::HEAD, document::encode_sealed_as(head.format(), head)?, base.map(|base| &base.etag))
            .await
        {
            Ok(etag) => Ok(Some(HeadVersion { head: head.clone(), etag })),
            Err(error) if error.kind == Kind::Conflict => match self.head().await? {
                current if current.as_ref().map(|v| &v.etag) == base.map(|v| &v.etag) => {
                    Err(error.with_kind(Kind::Unreachable))
                }
                current => Ok(current),
            },
            Err(error) => Err(error),
        }
    }

    pub fn written_once(&self, path: &RelPath) -> Error {
        Error::new(
            Kind::Usage,
            format!("{} is write-once, and already holds other bytes", self.url().place(path.as_str())),
        )
        .remedy("save under a new name, or delete the key if it is the wrong one")
    }

    pub fn has_numbered_checkpoints(&self) -> Error {
        Error::new(
            Kind::Usage,
            format!("{} holds numbered checkpoints, which a `files` snapshot cannot follow", self.url()),
        )
        .remedy("leave --layout at auto, use another prefix, or run `ckpt-sync reset`")
    }

    pub fn no_checkpoint(&self) -> Error {
        Error::new(Kind::NoCheckpoint, format!("{} holds no checkpoint", self.url()))
            .remedy("check the URL, and whether `ckpt-sync ls` shows an unconfirmed save; for plain files of no known layout, add --layout files, and for side files alone --layout none")
    }
}

#[derive(Clone)]
pub struct HeadVersion {
    pub head: Head,
    pub(super) etag: Etag,
}
