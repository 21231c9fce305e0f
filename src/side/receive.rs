//! Downloads one object that no commit describes. It is one version of that object, by its ETag before and
//! after, and has matched its SHA-256 if a record speaks for it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::disk::blocking;
use crate::disk::side_ledger::SyncedFile;
use crate::disk::sink::Sink;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, IoContext, Kind, Result};
use crate::install::Draft;
use crate::model::manifest::Checksums;
use crate::model::path::RelPath;
use crate::model::side::Record;
use crate::repo::{Repo, side_records};
use crate::store::Listed;
use crate::transfer::{Downloader, Expected, KnownBlocks, Transfer};

/// An object has no mode, so it gets that of a new file.
const FILE_MODE: u32 = 0o644;

/// One version of an object.
pub struct ObjectVersion {
    pub listed: Listed,
    pub record: Option<Record>,
    pub is_recorded: bool,
}

impl ObjectVersion {
    pub fn unrecorded(listed: Listed) -> Self {
        Self { listed, record: None, is_recorded: false }
    }

    /// `None` if the key is absent.
    pub async fn at(repo: &Repo, key: &str) -> Result<Option<Self>> {
        let Some(listed) = repo.transfer.stat(key).await? else { return Ok(None) };
        let record = side_records::read(repo, key).await?;
        let is_recorded = record.is_some();
        let record = record.filter(|record| record.speaks_for(&listed.etag, listed.size));
        Ok(Some(Self { listed, record, is_recorded }))
    }

    pub fn mtime_ns(&self) -> i64 {
        self.record.as_ref().map_or(self.listed.modified_ns, |record| record.mtime_ns)
    }

    /// Fails as `Changed` unless it is still the key's version.
    pub async fn confirm(&self, transfer: &Transfer) -> Result<()> {
        match transfer.stat(&self.listed.key).await? {
            Some(now) if now.etag == self.listed.etag => Ok(()),
            _ => Err(Error::new(
                Kind::Changed,
                format!("{} changed while it was being read", transfer.url.place(&self.listed.key)),
            )),
        }
    }

    /// Writes it to the new file `draft`, durably.
    pub async fn download(&self, transfer: &Transfer, draft: &Path) -> Result<Checksums> {
        self.download_beside(transfer, draft, None).await
    }

    /// Like `download`, but it takes the blocks that an `earlier` version on the disk has too, as a log's start.
    pub async fn download_beside(
        &self,
        transfer: &Transfer,
        draft: &Path,
        earlier: Option<PathBuf>,
    ) -> Result<Checksums> {
        let mut known = KnownBlocks::default();
        earlier
            .zip(self.record.as_ref())
            .into_iter()
            .for_each(|(earlier, record)| known.add(earlier, &record.sums));
        let (path, size) = (draft.to_owned(), self.listed.size);
        let sink = blocking(move || Sink::open(&path, size)).await?.map(Arc::new);
        let sink = sink.ok_or_else(|| Error::new(Kind::Other, format!("{draft:?} is in use")))?;
        let expected =
            self.record.as_ref().map_or(Expected::Size(size), |record| Expected::Checksums(&record.sums));
        let sums = match Downloader::reusing(transfer, known)
            .download(&self.listed.key, expected, Some(sink.clone()))
            .await
        {
            Err(error) if error.kind != Kind::Damaged => return Err(error),
            outcome => self.confirm(transfer).await.and(outcome)?,
        };
        blocking(move || sink.file.sync_all().at("write", &sink.path)).await.map(|()| sums)
    }

    pub fn as_draft(&self, draft: PathBuf) -> Draft {
        let mode = self.record.as_ref().map_or(FILE_MODE, |record| record.mode);
        let folder_modes = self.record.iter().flat_map(|record| record.folder_modes.clone()).collect();
        Draft { draft, mode, folder_modes, mtime_ns: self.mtime_ns() }
    }

    /// Renames the draft in.
    pub async fn install(
        &self,
        state: &Arc<StateDir>,
        path: &RelPath,
        draft: PathBuf,
        sums: Checksums,
    ) -> Result<()> {
        let (owner, place, as_draft) = (state.clone(), path.clone(), self.as_draft(draft));
        let (etag, is_recorded) = (Some(self.listed.etag.clone()), self.is_recorded);
        blocking(move || {
            let stamp = as_draft.install(&owner, &place, &sums)?;
            owner.side.note(&place, SyncedFile::received(stamp, etag, is_recorded));
            Ok(())
        })
        .await
    }
}
