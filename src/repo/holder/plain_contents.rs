//! Reads what the plain keys hold. It writes nothing, and its requests go side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::{try_join_all, try_join4};

use crate::error::{Error, Kind, Result, Tolerate};
use crate::model::commit::Commit;
use crate::model::digest::{Digest, Hasher};
use crate::model::head::Head;
use crate::model::manifest::{Entry, Manifest};
use crate::model::path::RelPath;
use crate::model::{keys, limits};
use crate::repo::prefix::Repo;
use crate::repo::verify;
use crate::store::Etag;

#[derive(Default)]
pub struct PlainContents {
    /// The commit that they last agreed with.
    pub manifest: Option<Arc<Manifest>>,
    /// Those of its plain copies that are known to be right.
    pub copies: BTreeMap<RelPath, Etag>,
    pub state: BTreeMap<RelPath, Vec<u8>>,
    pub ready: bool,
    pub finished: bool,
}

pub fn seal(copies: &BTreeMap<RelPath, Etag>) -> Option<Digest> {
    let mut hasher = Hasher::default();
    copies.values().for_each(|etag| hasher.field(etag));
    (!copies.is_empty()).then(|| hasher.finish())
}

pub fn keys_of_marker(head: &Head, marker: &str) -> Vec<String> {
    let other = if marker == keys::READY { &head.ready_name } else { &head.finished_name };
    let other = other.as_ref().filter(|name| !keys::is_reserved(name)).map(RelPath::as_str);
    [marker].into_iter().chain(other).map(String::from).collect()
}

/// `previous` is the commit that they were last known to agree with, and `sealed` the hash of its copies' ETags. Fails as
/// `Damaged` unless the objects of `target`, the newest commit, are all there.
pub async fn read(
    repo: &Repo,
    head: &Head,
    (previous, sealed): (Option<Commit>, Option<Digest>),
    target: Option<&Arc<Manifest>>,
) -> Result<PlainContents> {
    let state = async {
        let manifest = match (previous, target) {
            (Some(previous), Some(target)) if previous.id == target.id => Some(target.clone()),
            (Some(previous), _) => repo.manifest(&previous).await.tolerate(Kind::Damaged)?,
            (None, _) => None,
        };
        let files = target.into_iter().chain(&manifest).flat_map(|manifest| manifest.state_files());
        let paths: BTreeSet<_> = files.map(|(path, _)| path.clone()).collect();
        let state = try_join_all(paths.into_iter().map(|path| read_state(repo, path))).await?;
        Ok::<_, Error>((manifest, state.into_iter().flatten().collect()))
    };
    let present = async {
        match target {
            Some(target) => verify::check_presence(repo, target).await,
            None => Ok(BTreeMap::new()),
        }
    };
    let (ready, finished) = (
        sense_marker(repo, head, keys::READY, head.ready),
        sense_marker(repo, head, keys::FINISHED, head.finished),
    );
    let ((manifest, state), present, ready, finished) = try_join4(state, present, ready, finished).await?;
    let agreed = target.filter(|target| manifest.as_ref().is_some_and(|previous| previous.id == target.id));
    let etags = agreed
        .into_iter()
        .flat_map(|target| target.plain_copies())
        .filter_map(|(Entry { path, .. }, _)| Some((path.clone(), present.get(path.as_str())?.etag.clone())));
    let copies = Some(etags.collect()).filter(|etags| seal(etags) == sealed).unwrap_or_default();
    Ok(PlainContents { manifest, copies, state, ready, finished })
}

/// One too large to read is as wrong as an empty one.
async fn read_state(repo: &Repo, path: RelPath) -> Result<Option<(RelPath, Vec<u8>)>> {
    let bytes = repo.transfer.read(path.as_str(), limits::STATE_FILE_BYTES).await.tolerate(Kind::Damaged)?;
    Ok(bytes.unwrap_or(Some(Vec::new())).map(|bytes| (path, bytes)))
}

/// Whether the marker is up. One whose keys disagree counts as the opposite of `wanted`.
async fn sense_marker(repo: &Repo, head: &Head, marker: &str, wanted: bool) -> Result<bool> {
    for key in keys_of_marker(head, marker) {
        if repo.transfer.stat(&key).await?.is_some() != wanted {
            return Ok(!wanted);
        }
    }
    Ok(wanted)
}
