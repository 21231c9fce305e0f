//! Where blocks that an earlier checkpoint had can be found without crossing the link: in the store for an
//! upload, on the disk for a download. It is only a hint, and whatever is taken from there is checked.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::model::digest::Digest;
use crate::model::manifest::Checksums;

/// A block is found only at the offset that it had, whatever its file is called.
pub struct KnownBlocks<Place> {
    blocks: HashMap<(u64, Digest), Arc<Place>>,
    is_withdrawn: AtomicBool,
}

impl<Place> Default for KnownBlocks<Place> {
    fn default() -> Self {
        Self { blocks: HashMap::new(), is_withdrawn: false.into() }
    }
}

impl<Place> KnownBlocks<Place> {
    pub fn add(&mut self, place: Place, sums: &Checksums) {
        let place = Arc::new(place);
        let blocks = sums.blocks().zip(&sums.sha256);
        self.blocks.extend(blocks.map(|(range, sha256)| ((range.start, *sha256), place.clone())));
    }

    pub(super) fn find(&self, offset: u64, sha256: Digest) -> Option<Arc<Place>> {
        self.blocks.get(&(offset, sha256)).filter(|_| !self.is_withdrawn.load(Relaxed)).cloned()
    }

    /// Says whether they were still on offer.
    pub(super) fn withdraw(&self) -> bool {
        !self.is_withdrawn.swap(true, Relaxed)
    }
}
