//! SHA-256 values, and the blocks that a file is cut into for hashing and transfer.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::limits;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "hex")] [u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Its first bytes, where a collision costs little.
    pub fn short(&self) -> u64 {
        self.0.first_chunk().copied().map_or(0, u64::from_le_bytes)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Default)]
pub struct Hasher(Sha256);

impl Hasher {
    pub fn update(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.update(bytes);
    }

    /// Adds a value of any length so that it cannot run into its neighbours.
    pub fn field(&mut self, bytes: impl AsRef<[u8]>) {
        self.update((bytes.as_ref().len() as u64).to_le_bytes());
        self.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest(self.0.finalize().into())
    }
}

/// Hashes bytes block by block, whatever portions they come in.
pub struct BlockHasher {
    block_size: u64,
    open: (Hasher, u64),
    sums: Vec<Digest>,
}

impl BlockHasher {
    pub fn new(block_size: u64) -> Self {
        Self { block_size, open: Default::default(), sums: Vec::new() }
    }

    pub fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (own, rest) =
                bytes.split_at((self.block_size - self.open.1).min(bytes.len() as u64) as usize);
            self.open.0.update(own);
            (self.open.1, bytes) = (self.open.1 + own.len() as u64, rest);
            if self.open.1 == self.block_size {
                self.sums.push(std::mem::take(&mut self.open).0.finish());
            }
        }
    }

    pub fn finish(mut self) -> Vec<Digest> {
        self.sums.extend((self.open.1 > 0).then(|| self.open.0.finish()));
        self.sums
    }
}

/// A block may be a part of a multipart upload by itself, so it grows in whole MiB to fit S3's part count.
pub fn block_size_for(size: u64, preferred: u64) -> u64 {
    let least = size.div_ceil(limits::PARTS);
    if least <= preferred { preferred } else { least.next_multiple_of(limits::MIB) }
}

/// An empty file has no blocks.
pub fn blocks(size: u64, block_size: u64) -> impl Iterator<Item = Range<u64>> + Send + use<> {
    (0..size.div_ceil(block_size)).map(move |n| n * block_size..size.min((n + 1).saturating_mul(block_size)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use limits::MIB;

    #[test]
    fn parts_grow_to_fit_the_part_limit() {
        assert_eq!(block_size_for(2048 * MIB, 8 * MIB), 8 * MIB);
        assert_eq!(block_size_for(80_000 * MIB, 8 * MIB), 8 * MIB);
        assert_eq!(block_size_for(80_000 * MIB + 1, 8 * MIB), 9 * MIB);
        for size in [80_000 * MIB + 1, 1 << 40, 5 << 40, 48 << 40] {
            let block_size = block_size_for(size, 8 * MIB);
            assert!(blocks(size, block_size).count() as u64 <= limits::PARTS);
            assert!(block_size <= limits::MAX_PART_BYTES);
            assert_eq!(blocks(size, block_size).map(|block| block.end - block.start).sum::<u64>(), size);
        }
    }
}
