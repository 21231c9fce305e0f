//! Decides where each file's bytes go, and sends them. Bytes go to a plain key only where nothing has
//! ever been; all else goes to an object of its own, so nothing that a commit needs is overwritten.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::pin::Pinned;
use crate::disk::access::Readers;
use crate::disk::blocking;
use crate::disk::journal::{Journal, Sent};
use crate::error::{Error, Kind, Result};
use crate::model::id::CommitId;
use crate::model::keys::{self, Name};
use crate::model::manifest::{Content, Location, Manifest, Stored};
use crate::model::node::{Node, NodeKind};
use crate::model::path::RelPath;
use crate::repo::Attempt;
use crate::transfer::{Transfer, Uploader};

/// A file of a fixed name up to this size travels in the manifest, which saves two requests.
const INLINE_FILE_BYTES: u64 = 1024;
/// Every follower reads the whole manifest, also for files that it has.
const INLINE_BYTES: u64 = 1024 * 1024;

#[derive(Clone)]
enum Route {
    /// Not a file.
    Nowhere,
    /// Not of this node's share, or sent as a patch.
    Elsewhere,
    Reuse(Stored),
    /// In the manifest, or to the object if the manifest has more readers than the file.
    Inline(Name),
    /// To the plain key, or to the object if that key turns out to be taken.
    Plain(Name),
    Object(Name),
}

pub struct Upload {
    pub attempt: Attempt,
    pinned: Arc<Pinned>,
    routes: Vec<Route>,
    bytes: u64,
}

/// Notes the keys that a file may leave behind, and says whether it goes to its plain key.
pub fn expect(
    attempt: &mut Attempt,
    transfer: &Transfer,
    (path, size): (&RelPath, u64),
    blob: &Name,
    may_go_plain: bool,
) -> bool {
    if transfer.is_worth_reusing(size) {
        attempt.large.extend([blob.object_key(), path.as_str().into()]);
    }
    let goes_plain = may_go_plain && keys::can_be_plain(path, transfer.url.prefix_bytes());
    attempt.plain.extend(goes_plain.then(|| path.clone()));
    goes_plain
}

impl Upload {
    pub fn plan(
        transfer: &Transfer,
        pinned: Arc<Pinned>,
        unchanged: BTreeMap<RelPath, Stored>,
        may_go_plain: bool,
        is_ours: impl Fn(&Node) -> bool,
    ) -> Self {
        let id = CommitId::unique();
        let blob = |index, node: &Node| is_ours(node).then(|| Name::blob(&id, index));
        Self::route(transfer, pinned, id.clone(), unchanged, may_go_plain, false, blob)
    }

    /// For the files of a delta that get no patch. None goes to a plain key.
    pub fn plan_delta(
        transfer: &Transfer,
        pinned: Arc<Pinned>,
        unchanged: BTreeMap<RelPath, Stored>,
        is_whole: impl Fn(&Node) -> bool,
    ) -> Self {
        let attempt = Attempt::for_delta();
        let blob = |index, node: &Node| is_whole(node).then(|| attempt.blob(index));
        let mut upload = Self::route(transfer, pinned, attempt.id.clone(), unchanged, false, true, blob);
        let large = upload.attempt.large.into_iter().filter(|key| key.starts_with(keys::OBJECTS)).collect();
        upload.attempt = Attempt { large, ..attempt };
        upload
    }

    /// For the files that this node sends of a checkpoint that others send to as well.
    pub fn plan_share(
        transfer: &Transfer,
        pinned: Arc<Pinned>,
        id: CommitId,
        may_go_plain: bool,
        is_ours: impl Fn(&Node) -> bool,
    ) -> Self {
        let blob = |_, node: &Node| is_ours(node).then(|| Name::blob_of(&id, &node.path));
        Self::route(transfer, pinned, id.clone(), BTreeMap::new(), may_go_plain, false, blob)
    }

    fn route(
        transfer: &Transfer,
        pinned: Arc<Pinned>,
        id: CommitId,
        mut unchanged: BTreeMap<RelPath, Stored>,
        may_go_plain: bool,
        inlines_any: bool,
        blob: impl Fn(usize, &Node) -> Option<Name>,
    ) -> Self {
        let checkpoint = &pinned.checkpoint;
        let mut attempt = Attempt { id, ..Attempt::new(&checkpoint.name, checkpoint.step) };
        let (mut inlined, mut bytes) = (0, 0);
        let route = |(index, node): (usize, &Node)| {
            let (size, Some(blob)) = (node.stamp.size, blob(index, node)) else { return Route::Elsewhere };
            if !node.is_file() {
                return Route::Nowhere;
            }
            if let Some(stored) = unchanged.remove(&node.path) {
                inlined += if matches!(stored.at, Location::Inline(_)) { size } else { 0 };
                return Route::Reuse(stored);
            }
            let comes_last =
                checkpoint.markers.contains(&node.path) || checkpoint.shared.contains(&node.path);
            if expect(&mut attempt, transfer, (&node.path, size), &blob, may_go_plain && !comes_last) {
                bytes += size;
                Route::Plain(blob)
            } else if (inlines_any || checkpoint.layout.is_snapshot() || comes_last)
                && size <= INLINE_FILE_BYTES
                && inlined + size <= INLINE_BYTES
            {
                inlined += size;
                Route::Inline(blob)
            } else {
                bytes += size;
                Route::Object(blob)
            }
        };
        let routes = checkpoint.members.iter().enumerate().map(route).collect();
        Self { attempt, pinned, routes, bytes }
    }

    /// Fails as `Changed` unless every file stayed as it was pinned until all of its bytes were read.
    pub async fn send(
        &self,
        transfer: &Transfer,
        uploader: &Uploader,
        journal: Arc<Journal>,
    ) -> Result<Manifest> {
        transfer.meter.plan(self.bytes);
        let ours = (0..self.routes.len()).filter(|index| !matches!(self.routes[*index], Route::Elsewhere));
        let jobs = ours.collect::<Vec<_>>().into_iter().map(|index| {
            let (transfer, pinned, journal, route) =
                (transfer.clone(), self.pinned.clone(), journal.clone(), self.routes[index].clone());
            let uploader = uploader.clone();
            async move {
                let node = &pinned.checkpoint.members[index];
                let content = match (&node.kind, route) {
                    (NodeKind::Symlink(target), _) => Content::Symlink { target: target.clone() },
                    (_, Route::Nowhere) => Content::Directory,
                    (_, Route::Reuse(stored)) => Content::File(stored),
                    (_, route) => {
                        Content::File(send_file(&transfer, &uploader, &pinned, index, route, &journal).await?)
                    }
                };
                Ok(pinned.checkpoint.entry(node, content))
            }
        });
        Ok(self.pinned.checkpoint.manifest(self.attempt.id.clone(), transfer.each(jobs).await?))
    }
}

async fn send_file(
    transfer: &Transfer,
    uploader: &Uploader,
    pinned: &Arc<Pinned>,
    index: usize,
    route: Route,
    journal: &Journal,
) -> Result<Stored> {
    let node = &pinned.checkpoint.members[index];
    let copied = keys::can_be_plain(&node.path, transfer.url.prefix_bytes());
    let is_usable = |sent: &&Sent| sent.stored.at != Location::Plain || matches!(route, Route::Plain(_));
    if let Some(sent) = journal.earlier(&node.path, node.stamp).filter(is_usable)
        && let Some(key) = sent.stored.key(&node.path)
        && transfer
            .stat(&key)
            .await?
            .is_some_and(|listed| listed.etag == sent.etag && listed.size == node.stamp.size)
    {
        transfer.meter.advance(node.stamp.size);
        return Ok(sent.stored.clone());
    }
    let owner = pinned.clone();
    let file = blocking(move || owner.open(&owner.checkpoint.members[index])).await?;
    let to_object = async |blob: Name| {
        Ok::<_, Error>((uploader.upload(&file, &blob.object_key()).await?, Location::Object(blob)))
    };
    let ((sums, etag), at) = match route {
        Route::Plain(blob) => match uploader.upload(&file, node.path.as_str()).await {
            Err(error) if error.kind == Kind::Conflict => to_object(blob).await?,
            outcome => (outcome?, Location::Plain),
        },
        Route::Object(blob) => to_object(blob).await?,
        Route::Inline(blob) if transfer.keeps_modes() && file.readers != Readers::Anyone => {
            to_object(blob).await?
        }
        _ => {
            let read =
                move || file.read(0..file.size()).and_then(|bytes| file.check_closed().map(|()| bytes));
            return Ok(Stored::inline(blocking(read).await?, copied));
        }
    };
    blocking(move || file.check_closed()).await?;
    let stored = Stored { sums, copied: copied && at != Location::Plain, at };
    journal.add(&Sent { path: node.path.clone(), stamp: node.stamp, etag, stored: stored.clone() });
    Ok(stored)
}
