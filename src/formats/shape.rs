//! What the check of a file is given, and what it finds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use async_trait::async_trait;

use crate::error::Result;
use crate::model::limits::MIB;

/// The most that is held of one file: a header, a zip's directory, a JSON text.
pub const HELD_BYTES: u64 = 32 * MIB;

#[async_trait]
pub trait FileBytes: Send + Sync {
    fn size(&self) -> u64;

    /// Only for a range within the size.
    async fn read(&self, range: Range<u64>) -> Result<Vec<u8>>;
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Shape {
    #[default]
    Unknown,
    Whole,
    /// Has no bytes yet, or only zeros where its header belongs.
    Blank,
    /// Completes "the file …".
    Torn(String),
}

#[derive(Clone, Debug, Default)]
pub struct FileFacts {
    pub shape: Shape,
    /// The files that must lie beside it.
    pub siblings: BTreeSet<String>,
    /// The wanted fields that it has. One that is no text or number is empty.
    pub fields: BTreeMap<String, String>,
    /// The paths that Lightning lists as its best few checkpoints.
    pub best_few: Vec<String>,
    /// Nothing is known of it, since reading it failed.
    pub is_unreadable: bool,
}

impl From<Shape> for FileFacts {
    fn from(shape: Shape) -> Self {
        Self { shape, ..Self::default() }
    }
}

/// Also true of a file that was cut within its magic number.
pub fn starts_like(start: &[u8], magic: &[u8]) -> bool {
    start.starts_with(magic) || magic.starts_with(start)
}

pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

pub fn against_size(size: u64, needed: u64) -> Shape {
    if size < needed { Shape::Torn(format!("has {size} of its {needed} bytes")) } else { Shape::Whole }
}

pub fn cut_in(part: &str) -> Shape {
    Shape::Torn(format!("ends in the middle of its {part}"))
}

pub struct ZipEntry {
    pub header_at: u64,
    pub size: u64,
    pub is_stored: bool,
}

pub type ZipEntries = BTreeMap<String, ZipEntry>;
