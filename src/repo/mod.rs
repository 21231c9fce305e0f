//! A prefix as a repository of commits. Anyone may read through `Repo` and `Finder`; all that
//! changes a commit goes through `Writer`, which exists only while the lease is held.

mod adopt;
mod attempt;
mod catalog;
mod commit;
mod displace;
mod finder;
mod foreign;
mod lease;
mod listing;
mod lock;
mod mirror;
mod pins;
mod probe;
mod prune;
mod rewind;
mod verify;
mod writer;

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::{Settings, StoreUrl};
use crate::disk::blocking;
use crate::error::{Error, Kind, Result};
use crate::model::commit::Commit;
use crate::model::digest::Digest;
use crate::model::document::{self, Link, damaged};
use crate::model::head::Head;
use crate::model::keys::{self, Name};
use crate::model::limits;
use crate::model::manifest::Manifest;
use crate::store::{self, Condition, Etag, Store};
use crate::transfer::{Budget, Fetched, READS, Transfer};
pub use attempt::Attempt;
pub use catalog::View;
pub use commit::{Role, Uploaded};
pub use finder::{Finder, Latest, Look, Source};
pub use lease::{Claim, Lease};
pub use writer::Writer;

#[derive(Clone)]
pub struct Repo {
    pub transfer: Transfer,
    pub settings: Arc<Settings>,
}

#[derive(Clone)]
pub struct Version {
    pub head: Head,
    etag: Etag,
}

impl Repo {
    pub async fn open(url: &StoreUrl, settings: &Settings, budget: Arc<Budget>) -> Result<Self> {
        Ok(Self::on(store::open(url, settings).await?, url, settings, budget))
    }

    pub fn on(store: Arc<dyn Store>, url: &StoreUrl, settings: &Settings, budget: Arc<Budget>) -> Self {
        Self { transfer: Transfer::new(store, url, settings, budget), settings: Arc::new(settings.clone()) }
    }

    pub fn url(&self) -> &StoreUrl {
        &self.transfer.url
    }

    pub async fn head(&self) -> Result<Option<Version>> {
        self.head_since(None).await
    }

    /// One conditional request, unless head has changed.
    async fn head_since(&self, known: Option<&Version>) -> Result<Option<Version>> {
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

    pub async fn manifest(&self, commit: &Commit) -> Result<Arc<Manifest>> {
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

    pub fn no_checkpoint(&self) -> Error {
        Error::new(Kind::NoCheckpoint, format!("{} holds no checkpoint", self.url()))
            .remedy("check the URL; for plain files of no known layout, add --layout files")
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
