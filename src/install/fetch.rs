//! Fills one file in staging, by download or by patching. Either way each block has matched its SHA-256, and the file is
//! synced, before it counts.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use crate::disk::open_file::OpenFile;
use crate::disk::sink::Sink;
use crate::disk::staging::Staging;
use crate::disk::{blocking, durable};
use crate::error::{Error, IoContext, Kind, Result, Tolerate};
use crate::model::digest::Digest;
use crate::model::manifest::{Checksums, Location, Piece, Stored};
use crate::model::path::RelPath;
use crate::patch::{self, PatchFiles, PatchStack};
use crate::repo::{Recipe, Start};
use crate::transfer::{Downloader, Expected, Transfer};

/// Enough to keep a network disk busy.
const SYNC_THREADS: usize = 16;

pub struct Fetch {
    /// As the commit has it.
    path: RelPath,
    sums: Checksums,
    recipe: Recipe<PathBuf>,
    /// For a file that is downloaded whole: the way from what an unfinished download has left of an earlier version. The
    /// blocks that come out right need no download, so a reader that the trainer outruns still gains ground.
    pub head_start: Option<Box<Recipe<PathBuf>>>,
    /// Whether staging has some of the file already.
    is_begun: bool,
    staging: Staging,
}

/// Leaves nothing else in staging, and returns how many bytes it needed from the store.
pub async fn fetch_all(downloader: &Downloader, staging: &Staging, mut fetches: Vec<Fetch>) -> Result<u64> {
    let repeats = take_repeats(downloader, &mut fetches);
    let wanted: Box<dyn Iterator<Item = PathBuf> + Send> =
        Box::new(fetches.iter().chain(&repeats).flat_map(Fetch::files));
    let left = staging.keep_only(wanted).await?;
    if !left.is_empty() {
        fetches.iter_mut().for_each(|fetch| fetch.is_begun = left.contains(&fetch.file()));
    }
    let bytes = fetches.iter().map(Fetch::bytes).fold(0, u64::saturating_add);
    downloader.transfer().meter.plan(bytes);
    // All pieces come first, since they are small and the first to be pruned.
    fetch_pieces(downloader, staging, fetches.iter().map(|fetch| &fetch.recipe).collect()).await?;
    let head_starts = fetches.iter().flat_map(|fetch| fetch.head_start.as_deref()).collect();
    if fetch_pieces(downloader, staging, head_starts).await.tolerate(Kind::Damaged)?.is_some() {
        // Every part is brought forward before any download, or the next attempt would find some too far behind.
        for fetch in &mut fetches {
            Box::pin(fetch.take_head_start(downloader)).await?;
        }
    }
    for fetches in [fetches, repeats] {
        // Files that may only need a check do not keep the others from the link.
        let [fresh, begun] = [downloader.clone(), downloader.with_own_order()];
        let run = move |fetch: Fetch| {
            let downloader = if fetch.is_begun { begun.clone() } else { fresh.clone() };
            fetch.run(downloader)
        };
        let unsynced = downloader.transfer().each(fetches.into_iter().map(run)).await?;
        sync_all(downloader.transfer(), unsynced.into_iter().flatten().collect()).await?;
    }
    Ok(bytes)
}

/// Once all are written, one sync does most of the work for its neighbours.
async fn sync_all(transfer: &Transfer, files: Vec<PathBuf>) -> Result<()> {
    let sync =
        |files: Vec<PathBuf>| blocking(move || files.iter().try_for_each(|file| durable::sync_file(file)));
    let batches: Vec<_> =
        files.chunks(files.len().div_ceil(SYNC_THREADS).max(1)).map(<[_]>::to_vec).collect();
    transfer.each(batches.into_iter().map(sync)).await.map(drop)
}

/// Takes out the large files that have the bytes of an earlier one, and has each of them copied from that.
fn take_repeats(downloader: &Downloader, fetches: &mut Vec<Fetch>) -> Vec<Fetch> {
    let mut firsts = HashMap::<_, PathBuf>::new();
    let is_repeat = |fetch: &mut Fetch| {
        if !downloader.transfer().is_worth_reusing(fetch.sums.size) {
            return false;
        }
        let Some(first) = firsts.get(&fetch.sums.identity()) else {
            firsts.insert(fetch.sums.identity(), fetch.file());
            return false;
        };
        (fetch.recipe, fetch.head_start) =
            (Recipe { start: Start::OnDisk(first.clone()), patches: Vec::new() }, None);
        true
    };
    fetches.extract_if(.., is_repeat).collect()
}

fn pieces(recipe: &Recipe<PathBuf>) -> impl Iterator<Item = &Piece> + Send {
    recipe.patches.iter().flat_map(|(patch, _)| &patch.pieces)
}

async fn fetch_pieces(
    downloader: &Downloader,
    staging: &Staging,
    recipes: Vec<&Recipe<PathBuf>>,
) -> Result<()> {
    let pieces: BTreeMap<_, _> =
        recipes.into_iter().flat_map(pieces).map(|piece| (staging.piece(piece), piece.clone())).collect();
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
    downloader.transfer().each(pieces.into_iter().map(download)).await.map(drop)
}

impl Fetch {
    pub fn new(staging: &Staging, path: RelPath, sums: &Checksums, mut recipe: Recipe<PathBuf>) -> Self {
        if matches!(&recipe.start, Start::InStore(_, stored) if stored.sums == *sums) {
            recipe.patches.clear();
        }
        Self { path, sums: sums.clone(), recipe, head_start: None, is_begun: false, staging: staging.clone() }
    }

    pub fn file(&self) -> PathBuf {
        self.staging.path(&self.path, self.sums.identity())
    }

    /// All that it keeps in staging.
    fn files(&self) -> impl Iterator<Item = PathBuf> {
        let of_recipe =
            |recipe| pieces(recipe).map(|piece| self.staging.piece(piece)).chain([self.base_file(recipe)]);
        self.head_start.as_deref().into_iter().chain([&self.recipe]).flat_map(of_recipe).chain([self.file()])
    }

    /// How many it downloads, if it has no head start.
    fn bytes(&self) -> u64 {
        let start = match &self.recipe.start {
            Start::InStore(path, stored) => stored.key(path).map_or(0, |_| stored.sums.size),
            Start::OnDisk(_) => 0,
        };
        pieces(&self.recipe).fold(start, |total, piece| total.saturating_add(piece.size))
    }

    pub fn is_patched(&self) -> bool {
        !matches!(&self.recipe.start, Start::InStore(_, stored) if stored.sums == self.sums)
    }

    fn base_file(&self, recipe: &Recipe<PathBuf>) -> PathBuf {
        match &recipe.start {
            Start::OnDisk(file) => file.clone(),
            Start::InStore(path, stored) => self.staging.path(path, stored.sums.identity()),
        }
    }

    /// What it writes counts for nothing by itself: the download checks each block, and fetches those that are wrong.
    async fn take_head_start(&mut self, downloader: &Downloader) -> Result<()> {
        let Some(recipe) = self.head_start.take() else { return Ok(()) };
        let sink = self.staging.open(self.file(), self.sums.size).await?;
        self.is_begun = true;
        self.patch(downloader, &recipe, &sink).await.tolerate(Kind::Damaged).tolerate(Kind::Changed)?;
        let part = self.base_file(&recipe);
        blocking(move || std::fs::remove_file(&part).if_present("delete", &part).map(drop)).await
    }

    /// Gives the file if it has yet to be synced.
    pub async fn run(self, downloader: Downloader) -> Result<Option<PathBuf>> {
        let filled = match self.small_object(downloader.transfer()) {
            Some(key) => match downloader.read(&key, &self.sums).await {
                Ok(bytes) => self.staging.put(self.file(), bytes).await.map(|()| Some(self.file())),
                Err(error) => Err(error),
            },
            None => Box::pin(self.fill(&downloader)).await.map(|()| None),
        };
        filled.map_err(|error| match error.kind {
            Kind::Other => error.context(format!("cannot download {:?}", self.path)),
            _ => error,
        })
    }

    /// The key of a small file that can come from nowhere else. It is read into memory and then written at once.
    fn small_object(&self, transfer: &Transfer) -> Option<String> {
        let Start::InStore(path, stored) = &self.recipe.start else { return None };
        stored.key(path).filter(|_| transfer.is_small(self.sums.size) && !self.is_begun && !self.is_patched())
    }

    async fn fill(&self, downloader: &Downloader) -> Result<()> {
        let sink = self.staging.open(self.file(), self.sums.size).await?;
        match &self.recipe.start {
            Start::InStore(path, stored) if !self.is_patched() => {
                download(downloader, path, stored, &sink).await?
            }
            _ => Box::pin(self.fill_by_patches(downloader, &sink)).await?,
        }
        blocking(move || sink.sync()).await
    }

    async fn fill_by_patches(&self, downloader: &Downloader, sink: &Arc<Sink>) -> Result<()> {
        if let Start::InStore(path, stored) = &self.recipe.start {
            let base = self.staging.open(self.base_file(&self.recipe), stored.sums.size).await?;
            download(downloader, path, stored, &base).await?;
        }
        let patched = self.patch(downloader, &self.recipe, sink).await.and_then(|sha256| {
            match sha256 == self.sums.sha256 {
                true => Ok(()),
                false => Err(Error::new(Kind::Damaged, "the result does not match its SHA-256")),
            }
        });
        patched.map_err(|error| error.context(format!("cannot patch {:?}", self.path)))?;
        downloader.transfer().vitals.reused_bytes.add(self.sums.size.saturating_sub(self.bytes()));
        Ok(())
    }

    /// Writes what the recipe's patches make of its base, and returns the hash of each block.
    async fn patch(
        &self,
        downloader: &Downloader,
        recipe: &Recipe<PathBuf>,
        sink: &Arc<Sink>,
    ) -> Result<Vec<Digest>> {
        let layers = recipe.patches.iter().map(|(patch, size)| PatchFiles {
            size: *size,
            pieces: patch
                .pieces
                .iter()
                .map(|piece| (piece.start..piece.end, self.staging.piece(piece)))
                .collect(),
        });
        let base = self.base_file(recipe);
        let base = blocking(move || OpenFile::open_any(&base))
            .await
            .map_err(|error| error.with_kind(Kind::Changed))?;
        let (growing, size) = (sink.clone(), self.sums.size);
        blocking(move || growing.grow_to(size)).await?;
        let (stack, block_size) =
            (Arc::new(PatchStack { base, layers: layers.collect() }), self.sums.block_size);
        let writes = patch::spans(self.sums.size, block_size).map(|span| {
            let (stack, sink) = (stack.clone(), sink.clone());
            downloader.transfer().compute(patch::WORKING_BYTES, move || stack.write(&span, block_size, &sink))
        });
        Ok(downloader.transfer().each(writes).await?.concat())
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
