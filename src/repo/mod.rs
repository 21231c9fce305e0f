//! A prefix as a repository of commits. Anyone may read through `Repo` and `Finder`; all that
//! changes a commit goes through `Writer`, which exists only while the lease is held.

mod adopt;
mod attempt;
mod catalog;
mod chain;
mod choose;
mod commit;
mod deltas;
mod displace;
mod finder;
mod foreign;
mod lease;
mod listing;
mod lock;
mod markers;
mod mirror;
mod pins;
mod probe;
mod prune;
mod rank;
mod rewind;
mod side_records;
mod team;
mod verify;
mod writer;

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::{Settings, StoreUrl};
use crate::disk::blocking;
use crate::error::{Error, Kind, Result};
use crate::model::commit::{Commit, CommitId};
use crate::model::digest::Digest;
use crate::model::document::{self, Link, damaged};
use crate::model::head::Head;
use crate::model::keys::{self, Name};
use crate::model::limits;
use crate::model::manifest::{Location, Manifest};
use crate::model::path::RelPath;
use crate::store::{self, Condition, Etag, Store};
use crate::transfer::{Budget, Fetched, READS, Transfer};
pub use attempt::Attempt;
pub use catalog::View;
pub use chain::{Chain, Navigator, Recipe, Start};
pub use commit::{Role, Uploaded};
pub use finder::{Finder, Latest, Look, OTHER_RUN, Source};
pub use lease::{Claim, Lease};
pub use listing::Listing;
use lock::Latch;
pub use rank::RankClaim;
pub use team::Roll;
pub use writer::Writer;

#[derive(Clone)]
pub struct Repo {
    pub transfer: Transfer,
    pub settings: Arc<Settings>,
    /// The prefix's own `.lock`, and then the one at `lock_url`.
    latches: Vec<Arc<Latch>>,
    bulletins: Option<Transfer>,
}

#[derive(Clone)]
pub struct Version {
    pub head: Head,
    etag: Etag,
}

impl Repo {
    pub async fn open(url: &StoreUrl, settings: &Settings, budget: Arc<Budget>) -> Result<Self> {
        let mut repo = Self::on(store::open(url, settings).await?, url, settings, budget);
        if let Some(shared) = settings.lock_url.as_ref().filter(|shared| *shared != url) {
            repo.latches.push(Latch::new(repo.transfer.to(shared, settings).await?));
        }
        if let Some(board) = &settings.bulletin {
            repo.bulletins = Some(repo.transfer.to(board, settings).await?);
        }
        Ok(repo)
    }

    /// Makes this prefix take turns with `others` at any `.lock` that they have in common.
    pub fn share_locks_with(&mut self, others: &[Self]) {
        for latch in &mut self.latches {
            let mut theirs = others.iter().flat_map(|other| &other.latches);
            if let Some(same) = theirs.find(|other| other.url() == latch.url()) {
                *latch = same.clone();
            }
        }
    }

    /// Another run's prefix, read with our settings but for those that name this one.
    pub async fn other_run(&self, url: &StoreUrl) -> Result<Self> {
        let settings =
            Settings { run_id: None, lock_url: None, bulletin: None, ..Settings::clone(&self.settings) };
        Ok(Self::through(self.transfer.to(url, &settings).await?, settings))
    }

    pub fn through(transfer: Transfer, settings: Settings) -> Self {
        Self {
            latches: vec![Latch::new(transfer.clone())],
            transfer,
            settings: Arc::new(settings),
            bulletins: None,
        }
    }

    pub fn on(store: Arc<dyn Store>, url: &StoreUrl, settings: &Settings, budget: Arc<Budget>) -> Self {
        Self::through(Transfer::new(store, url, settings, budget), settings.clone())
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

    pub async fn head(&self) -> Result<Option<Version>> {
        self.head_since(None).await
    }

    /// One conditional request, unless head has changed.
    pub async fn head_since(&self, known: Option<&Version>) -> Result<Option<Version>> {
        let read = || async {
            Ok(
                match self
                    .transfer
                    .fetch(keys::HEAD, limits::INDEX_BYTES, known.map(|known| &known.etag))
                    .await?
                {
                    Fetched::Absent => None,
                    Fetched::Unchanged => known.cloned(),
                    Fetched::Found(bytes, etag) => {
                        Some(Version { head: document::decode(&bytes, &self.url().place(keys::HEAD))?, etag })
                    }
                },
            )
        };
        reread(read).await.map_err(|error| match error.kind {
            Kind::Damaged => error.remedy(
                "restore an earlier version of it, or delete it: the plain files are then read as another program's",
            ),
            _ => error,
        })
    }

    /// Of a full commit.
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

    /// Of a commit that may be a delta.
    pub async fn delta_manifest(&self, commit: &Commit) -> Result<Arc<Manifest>> {
        let key = keys::manifest(&commit.id);
        let manifest: Manifest =
            self.read_document(&key, Some(commit.manifest_sha256), limits::MANIFEST_BYTES).await?;
        let is_as_listed =
            manifest.id == commit.id && manifest.name == commit.name && manifest.step == commit.step;
        let verdict =
            if is_as_listed { manifest.validate() } else { Err("it describes another commit".into()) };
        verdict.map_err(|fault| damaged(&self.url().place(&key), &fault))?;
        Ok(Arc::new(manifest))
    }

    /// Nothing vouches for it, so it serves only as a hint.
    pub async fn unchecked_manifest(&self, id: &CommitId) -> Option<Manifest> {
        let bytes = self.transfer.read(&keys::manifest(id), limits::MANIFEST_BYTES).await.ok()??;
        let manifest: Manifest = blocking(move || document::decode(&bytes, "a manifest")).await.ok()?;
        manifest.validate().ok().map(|()| manifest)
    }

    /// Fails as `Damaged` if the document is absent.
    async fn read_document<T: DeserializeOwned + Send + 'static>(
        &self,
        key: &str,
        sha256: Option<Digest>,
        limit: u64,
    ) -> Result<T> {
        reread(|| async {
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

    async fn write_linked(&self, purpose: &'static str, body: &impl Serialize) -> Result<Link> {
        let (name, bytes) = (Name::unique(purpose), document::encode(body)?);
        let sha256 = Digest::of(&bytes);
        self.transfer.write(&name.document_key(), bytes, Condition::Always).await?;
        Ok(Link { name, sha256 })
    }

    /// Writes head over `base`, and returns what head then is: ours if it has our token. A retry
    /// may lose to its own first try, so a refusal proves nothing until head is read back.
    async fn swap(&self, base: Option<&Version>, head: &mut Head) -> Result<Option<Version>> {
        head.token = keys::token();
        let condition = base.map_or(Condition::Absent, |base| Condition::Matches(base.etag.clone()));
        match self.transfer.write(keys::HEAD, document::encode_sealed(head)?, condition).await {
            Ok(etag) => Ok(Some(Version { head: head.clone(), etag })),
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

    pub fn no_checkpoint(&self) -> Error {
        Error::new(Kind::NoCheckpoint, format!("{} holds no checkpoint", self.url()))
            .remedy("check the URL; for plain files of no known layout, add --layout files, and for side files alone --layout none")
    }
}

/// Bytes that look damaged may only have been spoiled on the way.
async fn reread<T, F: Future<Output = Result<T>>>(read: impl Fn() -> F) -> Result<T> {
    for _ in 1..READS {
        match read().await {
            Err(error) if matches!(error.kind, Kind::Damaged | Kind::Other) => {}
            outcome => return outcome,
        }
    }
    read().await
}
