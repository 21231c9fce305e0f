//! Puts one side file at its plain key. Every write is conditional on the version that was last seen there,
//! and bytes that this directory never had are saved before they are replaced.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::OnceCell;

use super::capture::{Capture, CaptureRules, capture};
use super::claims::{Claims, unnamed_keys};
use crate::disk::open_file::OpenFile;
use crate::disk::side_ledger::SyncedFile;
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, scan};
use crate::error::{Kind, Result, Tolerate};
use crate::layout::ReservedPaths;
use crate::model::manifest::{Checksums, PERMISSION_BITS};
use crate::model::node::{Node, Stamp};
use crate::model::path::RelPath;
use crate::model::side::Record;
use crate::model::{keys, secrets};
use crate::repo::SideKeys;
use crate::retry::Retry;
use crate::store::{Etag, Listed};
use crate::transfer::Downloader;

/// A file that changes under each of these tries is left to the next round.
const AGAIN: Retry = Retry::AtOnce(&[Kind::Changed, Kind::Conflict], 3);

#[derive(Clone)]
pub struct SideSender {
    pub keys: SideKeys,
    pub state: Arc<StateDir>,
    pub rules: CaptureRules,
    /// Read at most once in a round, and only if a key that is there already is to be taken over.
    pub unnamed_keys: Arc<OnceCell<BTreeSet<RelPath>>>,
}

impl SideSender {
    /// Returns why the file was left out, if it was.
    pub async fn send(self, node: Node) -> Result<Option<String>> {
        match AGAIN.run(|| self.try_to_send(&node)).await {
            Err(error) if matches!(error.kind, Kind::Changed | Kind::Conflict) => {
                let place = node.path.under(&self.state.dir);
                Ok(blocking(move || Ok(place.exists()))
                    .await?
                    .then(|| format!("{:?} keeps changing", node.path)))
            }
            Err(error) if error.kind == Kind::Refused && self.clashes(&node.path).await.unwrap_or(false) => {
                Ok(Some(format!(
                    "{:?} cannot have its key, since this store has a file where it needs a folder, or the reverse",
                    node.path
                )))
            }
            outcome => outcome.map(|why| why.map(|why| format!("{:?} {why}", node.path))),
        }
    }

    async fn try_to_send(&self, node: &Node) -> Result<Option<String>> {
        let (path, transfer) = (&node.path, &self.keys.repo.transfer);
        if !keys::can_be_plain(path, transfer.url.prefix_bytes()) {
            return Ok(Some("has a name that cannot be a key; rename it".into()));
        }
        let (file, stamp) = match capture(&self.state, node, self.rules).await? {
            Capture::Taken(file) => (file.clone(), file.stamp()),
            Capture::NotYet(why) => return Ok(Some(why)),
        };
        if self.has_become_credential(path, &file).await? {
            return Ok(Some("holds credentials, and stays on this machine".into()));
        }
        let known = self.state.side.get(path);
        let is_replaceable = |known: &&SyncedFile| known.is_recorded && !self.is_write_once(path);
        if let Some(ours) = known.as_ref().filter(is_replaceable).and_then(|known| known.etag.as_ref())
            && let Some(sent) = self.keys.upload(&file, path, Some(ours)).await.tolerate(Kind::Conflict)?
        {
            return self.record(node, stamp, sent).await.map(|()| None);
        }
        let present = transfer.stat(path.as_str()).await?;
        if let Some(present) = &present {
            let is_recorded = transfer.stat(&keys::side_record(path.as_str())).await?.is_some();
            let is_claimed = self.is_claimed(path, is_recorded).await?;
            match Downloader::new(transfer).equals(&file, present).await? {
                Some(_) if is_claimed => {
                    self.state.side.note(
                        path,
                        SyncedFile { stamp, etag: Some(present.etag.clone()), is_recorded: false },
                    );
                    return Ok(None);
                }
                Some(sums) => {
                    return self.record(node, stamp, (sums, present.etag.clone())).await.map(|()| None);
                }
                None if is_claimed => {
                    return Ok(Some("has the key of a checkpoint's file; rename it".into()));
                }
                None if self.is_write_once(path) => return Err(self.keys.repo.written_once(path)),
                None if self.keys.repo.settings.handshake.contains(path)
                    || is_recorded
                        && known.is_some_and(|known| known.etag.as_ref() == Some(&present.etag)) => {}
                None => self.shelter(present).await?,
            }
        }
        let sent = self.keys.upload(&file, path, present.as_ref().map(|present| &present.etag)).await?;
        self.record(node, stamp, sent).await.map(|()| None)
    }

    /// The version that is sent may be later than the one that a scan judged.
    async fn has_become_credential(&self, path: &RelPath, file: &Arc<OpenFile>) -> Result<bool> {
        let is_named = self.state.withheld.allows(path) || self.keys.repo.settings.handshake.contains(path);
        if is_named || !secrets::may_be_credential(path, file.size()) {
            return Ok(false);
        }
        let file = file.clone();
        Ok(secrets::is_credential(path, &blocking(move || file.read(0..file.size())).await?))
    }

    async fn clashes(&self, path: &RelPath) -> Result<bool> {
        for folder in path.ancestors() {
            if self.keys.repo.transfer.stat(folder.as_str()).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(!self.keys.repo.transfer.list(&format!("{}/", path.as_str())).await?.is_empty())
    }

    fn is_write_once(&self, path: &RelPath) -> bool {
        self.keys.repo.settings.write_once.matches_within(path.as_str())
    }

    /// Whether a commit has a claim to the key: one in head as it is now, or one of a run that lies below this prefix.
    async fn is_claimed(&self, path: &RelPath, is_recorded: bool) -> Result<bool> {
        for folder in path.ancestors().filter(|_| !is_recorded) {
            if self.keys.repo.transfer.stat(&format!("{}/{}", folder.as_str(), keys::HEAD)).await?.is_some() {
                return Ok(true);
            }
        }
        let (view, suspected) = match &self.keys.fenced {
            Some(fenced) => (fenced.view(), ReservedPaths::default()),
            None if is_recorded => {
                (self.keys.repo.view().await?.unwrap_or_default().into(), ReservedPaths::default())
            }
            None => {
                (self.keys.repo.view().await?.unwrap_or_default().into(), ReservedPaths::of_any_trainer())
            }
        };
        Ok(Claims::default().add_to(suspected, &self.keys.repo, &view).await?.holds(path)
            || self
                .unnamed_keys
                .get_or_try_init(|| unnamed_keys(&self.keys.repo, &view))
                .await?
                .contains(path))
    }

    async fn shelter(&self, present: &Listed) -> Result<()> {
        let (transfer, shelter) =
            (&self.keys.repo.transfer, keys::rescue(&format!("{}\n{}", present.key, present.etag)));
        match self.keys.preserve(present, &shelter).await {
            Err(error) if error.kind == Kind::Damaged => return Err(error.with_kind(Kind::Changed)),
            preserved => preserved?,
        }
        let (place, shelter) = (transfer.url.place(&present.key), transfer.url.place(&shelter));
        tracing::warn!("replacing {place}, which came from elsewhere; its bytes are now at {shelter}");
        Ok(())
    }

    async fn record(&self, node: &Node, stamp: Stamp, (sums, etag): (Checksums, Etag)) -> Result<()> {
        let (path, run) = (node.path.clone(), self.keys.repo.settings.run_id.clone());
        let folders: Vec<_> = path.ancestors().map(|folder| folder.under(&self.state.dir)).collect();
        let folder_modes = blocking(move || {
            let mode = |folder| Ok(scan::inspect(folder)?.map_or(0o700, |now| now.mode() & PERMISSION_BITS));
            folders.iter().map(PathBuf::as_path).map(mode).collect()
        });
        let record = Record {
            path,
            etag,
            sums,
            mode: node.mode,
            folder_modes: folder_modes.await?,
            mtime_ns: stamp.mtime_ns,
            abandoned: false,
            run,
        };
        // Until the record is written, the key must not pass for another program's.
        let unfinished =
            SyncedFile { stamp: Stamp::default(), etag: Some(record.etag.clone()), is_recorded: true };
        self.state.side.note(&node.path, unfinished.clone());
        self.keys.write_record(&record).await?;
        self.state.side.note(&node.path, SyncedFile { stamp, ..unfinished });
        tracing::debug!("uploaded {:?}", node.path);
        Ok(())
    }
}
