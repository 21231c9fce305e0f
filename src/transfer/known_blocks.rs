//! Where blocks that another file has can be found without crossing the link: in the store for an
//! upload, on the disk for a download. It is only a hint, and whatever is taken from there is checked.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::model::digest::Digest;
use crate::model::manifest::Checksums;

/// A block is found only at the offset that it had, whatever its file is called.
#[derive(Clone)]
pub struct KnownBlocks<Place> {
    blocks: HashMap<(u64, Digest), Arc<(Place, Checksums)>>,
    is_withdrawn: Arc<AtomicBool>,
}

impl<Place> Default for KnownBlocks<Place> {
    fn default() -> Self {
        Self { blocks: HashMap::new(), is_withdrawn: Arc::default() }
    }
}

impl<Place> KnownBlocks<Place> {
    pub fn add(&mut self, place: Place, sums: &Checksums) {
        let file = Arc::new((place, sums.clone()));
        let blocks = sums.blocks().zip(&sums.sha256);
        self.blocks.extend(blocks.map(|(range, sha256)| ((range.start, *sha256), file.clone())));
    }

    /// A place that has all of these blocks in a row, from that offset on.
    pub(super) fn find(&self, offset: u64, block_size: u64, sha256: &[Digest]) -> Option<&Place> {
        let offsets = (0..).map(|index| offset + index * block_size);
        let mut files =
            offsets.zip(sha256).filter_map(|(offset, sha256)| self.blocks.get(&(offset, *sha256)));
        let has_all = |sums: &Checksums| {
            sums.sha256
                .get((offset / sums.block_size) as usize..)
                .is_some_and(|rest| rest.starts_with(sha256))
        };
        files.find(|file| has_all(&file.1)).map(|file| &file.0).filter(|_| !self.is_withdrawn.load(Relaxed))
    }

    /// Says whether they were still on offer.
    pub(super) fn withdraw(&self) -> bool {
        !self.is_withdrawn.swap(true, Relaxed)
    }
}
