//! Where blocks that an earlier checkpoint had can be found without crossing the link: in the store for an
//! upload, on the disk for a download. It is only a hint, and whatever is taken from there is checked.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Transfer;
use crate::model::digest::Digest;
use crate::model::limits::MIB;
use crate::model::manifest::Checksums;

/// A block is found only at the offset that it had, whatever its file is called.
pub struct Donors<Place> {
    blocks: HashMap<(u64, Digest), Arc<Place>>,
    is_withdrawn: AtomicBool,
}

impl<Place> Default for Donors<Place> {
    fn default() -> Self {
        Self { blocks: HashMap::new(), is_withdrawn: false.into() }
    }
}

impl<Place> Donors<Place> {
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

impl Transfer {
    /// A smaller file is sent sooner than its three requests for a copy.
    pub fn is_worth_reusing(&self, size: u64) -> bool {
        size >= self.part_size.min(MIB)
    }

    /// Whether a copied part can be checked without reading it back.
    pub fn can_reuse_keys(&self) -> bool {
        self.store.tags_parts_with_md5()
    }

    pub fn reusing_keys(&self, keys: Donors<String>) -> Self {
        Self { known_keys: Arc::new(keys), ..self.clone() }
    }

    pub fn reusing_files(&self, files: Donors<std::path::PathBuf>) -> Self {
        Self { known_files: Arc::new(files), ..self.clone() }
    }
}
