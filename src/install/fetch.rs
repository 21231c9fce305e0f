//! Fills one file in staging, by download or by patching. Either way each block has matched its SHA-256, and the file is
//! synced, before it counts.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use crate::disk::blocking;
use crate::disk::open_file::OpenFile;
use crate::disk::sink::Sink;
use crate::disk::staging::Staging;
use crate::error::{Error, IoContext, Kind, Result};
use crate::model::manifest::{Checksums, Location, Piece, Stored};
use crate::model::path::RelPath;
use crate::patch::{self, PatchFiles, PatchStack};
use crate::repo::{Recipe, Start};
use crate::transfer::{Downloader, Expected};

pub struct Fetch {
    /// As the commit has it.
    path: RelPath,
    sums: Checksums,
    recipe: Recipe<PathBuf>,
    staging: Staging,
}

/// Leaves nothing else in staging, and returns how many bytes it needed from the store.
pub async fn fetch_all(downloader: &Downloader, staging: &Staging, fetches: Vec<Fetch>) -> Result<u64> {
    staging.keep_only(fetches.iter().flat_map(Fetch::files).collect()).await?;
    let bytes = fetches.iter().map(Fetch::bytes).fold(0, u64::saturating_add);
    downloader.transfer().meter.plan(bytes);
    // All pieces come first, since they are small and the first to be pruned.
    let pieces: BTreeMap<_, _> =
        fetches.iter().flat_map(Fetch::pieces).map(|piece| (staging.piece(piece), piece.clone())).collect();
    let (shared, staging) = (downloader.clone(), staging.clone());
    let download = move |(file, piece): (PathBuf, Piece)| {
        let (downloader, staging) = (shared.clone(), staging.clone());
        async move {
            let sink = staging.open(file, piece.size).await?;
            downloader
                .download(&piece.object.object_key(), Expected::Checksums(&piece.sums()), Some(sink))
                .await
        }
    };
    downloader.transfer().each(pieces.into_iter().map(download)).await?;
    let shared = downloader.clone();
    downloader
        .transfer()
        .each(fetches.into_iter().map(move |fetch| fetch.run(shared.clone())))
        .await
        .map(|_| bytes)
}

impl Fetch {
    pub fn new(staging: &Staging, path: RelPath, sums: &Checksums, mut recipe: Recipe<PathBuf>) -> Self {
        if matches!(&recipe.start, Start::InStore(_, stored) if stored.sums == *sums) {
            recipe.patches.clear();
        }
        Self { path, sums: sums.clone(), recipe, staging: staging.clone() }
    }

    pub fn file(&self) -> PathBuf {
        self.staging.path(&self.path, self.sums.identity())
    }

    /// All that it keeps in staging.
    fn files(&self) -> impl Iterator<Item = PathBuf> {
        let base = self.is_patched().then(|| self.base_file());
        self.pieces().map(|piece| self.staging.piece(piece)).chain(base).chain([self.file()])
    }

    /// How many it downloads.
    fn bytes(&self) -> u64 {
        let start = match &self.recipe.start {
            Start::InStore(path, stored) => stored.key(path).map_or(0, |_| stored.sums.size),
            Start::OnDisk(_) => 0,
        };
        self.pieces().fold(start, |total, piece| total.saturating_add(piece.size))
    }

    fn is_patched(&self) -> bool {
        !matches!(&self.recipe.start, Start::InStore(_, stored) if stored.sums == self.sums)
    }

    fn pieces(&self) -> impl Iterator<Item = &Piece> + Send {
        self.recipe.patches.iter().flat_map(|(patch, _)| &patch.pieces)
    }

    fn base_file(&self) -> PathBuf {
        match &self.recipe.start {
            Start::OnDisk(file) => file.clone(),
            Start::InStore(path, stored) => self.staging.path(path, stored.sums.identity()),
        }
    }

    async fn run(self, downloader: Downloader) -> Result<()> {
        let sink = self.staging.open(self.file(), self.sums.size).await?;
        let filled = match &self.recipe.start {
            Start::InStore(path, stored) if !self.is_patched() => {
                download(&downloader, path, stored, &sink).await
            }
            _ => Box::pin(self.patch(&downloader, &sink)).await,
        };
        filled.map_err(|error| match error.kind {
            Kind::Other => error.context(format!("cannot download {:?}", self.path)),
            _ => error,
        })?;
        blocking(move || sink.file.sync_all().at("write", &sink.path)).await
    }

    async fn patch(&self, downloader: &Downloader, sink: &Arc<Sink>) -> Result<()> {
        let base = self.base_file();
        if let Start::InStore(path, stored) = &self.recipe.start {
            download(downloader, path, stored, &self.staging.open(base.clone(), stored.sums.size).await?)
                .await?;
        }
        let layers = self.recipe.patches.iter().map(|(patch, size)| PatchFiles {
            size: *size,
            pieces: patch
                .pieces
                .iter()
                .map(|piece| (piece.start..piece.end, self.staging.piece(piece)))
                .collect(),
        });
        let base = blocking(move || OpenFile::open_any(&base))
            .await
            .map_err(|error| error.with_kind(Kind::Changed))?;
        let (growing, size) = (sink.clone(), self.sums.size);
        blocking(move || growing.grow_to(size)).await?;
        let (stack, block_size) =
            (Arc::new(PatchStack { base, layers: layers.collect() }), self.sums.block_size);
        let writes = patch::spans(self.sums.size, block_size).map(|span| {
            let (stack, sink) = (stack.clone(), sink.clone());
            let blocks = (span.start / block_size) as usize..span.end.div_ceil(block_size) as usize;
            let expected = self.sums.sha256[blocks].to_vec();
            downloader.transfer().compute(patch::WORKING_BYTES, move || {
                match stack.write(&span, block_size, &sink)? == expected {
                    true => Ok(()),
                    false => Err(Error::new(Kind::Damaged, "the result does not match its SHA-256")),
                }
            })
        });
        downloader
            .transfer()
            .each(writes)
            .await
            .map_err(|error| error.context(format!("cannot patch {:?}", self.path)))?;
        downloader.transfer().vitals.reused_bytes.add(self.sums.size.saturating_sub(self.bytes()));
        Ok(())
    }
}

async fn download(downloader: &Downloader, path: &RelPath, stored: &Stored, sink: &Arc<Sink>) -> Result<()> {
    match (stored.key(path), &stored.at) {
        (Some(key), _) => {
            downloader.download(&key, Expected::Checksums(&stored.sums), Some(sink.clone())).await.map(drop)
        }
        (None, Location::Inline(bytes)) => {
            let (sink, bytes) = (sink.clone(), bytes.clone());
            blocking(move || sink.write(&bytes, 0)).await
        }
        (None, _) => Err(Error::new(Kind::Damaged, format!("{path:?} is a patch with no base"))),
    }
}
