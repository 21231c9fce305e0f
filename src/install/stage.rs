//! Gets every file of a commit onto the disk, checked and synced, without touching the directory.
//! A file that is already in place with the right bytes is not fetched.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::try_join;

use super::{Selection, folder};
use crate::disk::open_file::OpenFile;
use crate::disk::staging::Staging;
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, scan};
use crate::error::{Error, IoContext, Kind, Result};
use crate::model::manifest::{Location, Manifest, Stored};
use crate::model::node::Stamp;
use crate::model::path::RelPath;
use crate::repo::{Repo, Source};
use crate::transfer::{Donors, Expected, Transfer};

pub(super) enum Whereabouts {
    InPlace(Stamp),
    Staged(PathBuf),
}

/// A commit whose every file has matched its SHA-256.
pub struct Verified {
    pub manifest: Arc<Manifest>,
    pub(super) files: BTreeMap<RelPath, Whereabouts>,
    /// It goes beside the checkpoint that the directory continues from, and replaces nothing.
    pub(super) is_companion: bool,
}

pub async fn stage_source(
    repo: &Repo,
    state: &Arc<StateDir>,
    source: &Source,
    selection: &Selection,
) -> Result<Verified> {
    let manifest = async {
        match source {
            Source::Commit(commit) => repo.manifest(commit).await,
            Source::Foreign(foreign) => {
                foreign.download(Some(&Staging::of(state)), &|path| selection.wants(path)).await.map(Arc::new)
            }
        }
    };
    let (manifest, donors) = try_join(manifest, async { Ok(donors(repo, state, source).await) }).await?;
    let (manifest, folder) = selection.apply(manifest, &state.ledger())?;
    let files = stage(&repo.transfer.reusing_files(donors), state, manifest.clone(), &folder).await?;
    Ok(Verified { manifest, files, is_companion: selection.is_companion })
}

/// The blocks of the checkpoint that the directory continues from.
async fn donors(repo: &Repo, state: &StateDir, source: &Source) -> Donors<PathBuf> {
    let (ledger, mut donors) = (state.ledger(), Donors::default());
    let Some(base) = ledger.held.last().filter(|base| base.commit != *source.id()) else { return donors };
    let large = base.paths.iter().filter(|(_, known)| repo.transfer.is_worth_reusing(known.stamp.size));
    let places: HashMap<_, _> = large.filter_map(|(path, known)| Some((known.content?, path))).collect();
    let manifest = if places.is_empty() { None } else { repo.unchecked_manifest(&base.commit).await };
    for (_, stored) in manifest.iter().flat_map(Manifest::files) {
        if let Some(path) = places.get(&stored.sums.identity()) {
            donors.add(path.under(&state.dir), &stored.sums);
        }
    }
    donors
}

/// `folder` is what the manifest's paths start with, and their keys do not.
async fn stage(
    transfer: &Transfer,
    state: &Arc<StateDir>,
    manifest: Arc<Manifest>,
    folder: &str,
) -> Result<BTreeMap<RelPath, Whereabouts>> {
    if let Some(entry) =
        manifest.entries.iter().find(|entry| entry.path.under(&state.dir).starts_with(&state.path))
    {
        return Err(Error::new(
            Kind::Usage,
            format!("{:?} would be installed in the state directory", entry.path),
        )
        .remedy("choose another --state-dir"));
    }
    let staging = Staging::of(state);
    let data: Vec<_> =
        (0..manifest.entries.len()).filter(|index| manifest.entries[*index].file().is_some()).collect();
    let searches = (0..data.len()).map(|n| {
        let (state, manifest, index) = (state.clone(), manifest.clone(), data[n]);
        blocking(move || {
            let entry = &manifest.entries[index];
            entry
                .file()
                .filter(|_| !entry.state && !entry.marker)
                .map_or(Ok(None), |stored| find_in_place(&state, &entry.path, stored))
        })
    });
    let in_place = transfer.each(searches).await?;
    let (mut files, mut fetches, mut wanted, mut bytes) = (BTreeMap::new(), Vec::new(), HashSet::new(), 0u64);
    for ((entry, stored), stamp) in manifest.files().zip(in_place) {
        let whereabouts = stamp.map(Whereabouts::InPlace).unwrap_or_else(|| {
            let in_store = entry.path.as_str().strip_prefix(folder).and_then(|path| RelPath::new(path).ok());
            let in_store = in_store.unwrap_or_else(|| entry.path.clone());
            let file = staging.path(&in_store, stored.sums.identity());
            bytes = bytes.saturating_add(stored.key(&entry.path).map_or(0, |_| stored.sums.size));
            wanted.insert(file.clone());
            fetches.push((in_store, stored.clone(), file.clone()));
            Whereabouts::Staged(file)
        });
        files.insert(entry.path.clone(), whereabouts);
    }
    staging.keep_only(wanted).await?;
    transfer.meter.plan(bytes);
    let (shared, staging) = (transfer.clone(), staging.clone());
    transfer
        .each(
            fetches
                .into_iter()
                .map(move |(path, stored, file)| fetch(shared.clone(), staging.clone(), path, stored, file)),
        )
        .await?;
    Ok(files)
}

fn find_in_place(state: &StateDir, path: &RelPath, stored: &Stored) -> Result<Option<Stamp>> {
    let Some(metadata) = folder::inspect(&state.dir, path)?.filter(std::fs::Metadata::is_file) else {
        return Ok(None);
    };
    let stamp = scan::stamp(&metadata);
    // A file that cannot be read now is simply fetched.
    let is_same = state.ledger().content(path, stamp) == Some(stored.sums.identity())
        || OpenFile::open(&path.under(&state.dir), stamp)
            .and_then(|file| file.matches(&stored.sums))
            .unwrap_or(false);
    Ok(is_same.then_some(stamp))
}

async fn fetch(
    transfer: Transfer,
    staging: Staging,
    path: RelPath,
    stored: Stored,
    file: PathBuf,
) -> Result<()> {
    let sink = staging.open(file, stored.sums.size).await?;
    if let Some(key) = stored.key(&path) {
        transfer.download(&key, Expected::Checksums(&stored.sums), Some(sink.clone())).await.map_err(
            |error| match error.kind {
                Kind::Other => error.context(format!("cannot download {path:?}")),
                _ => error,
            },
        )?;
    }
    blocking(move || {
        if let Location::Inline(bytes) = &stored.at {
            sink.write(bytes, 0)?;
        }
        sink.file.sync_all().at("write", &sink.path)
    })
    .await
}
