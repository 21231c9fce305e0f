//! Tells whether a file of a known format is whole, from its structure and a few bounded reads. Nothing
//! in a file is executed. A file that does not start like its extension's format is not judged.

mod arrays;
mod json;
mod pickle;
#[cfg(test)]
mod tests;
mod torch;
mod zip;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use async_trait::async_trait;

use crate::error::Result;
use crate::model::limits::MIB;

/// The most that is held of one file: a header, a zip's directory, a JSON text.
const HELD_BYTES: u64 = 32 * MIB;
/// Every magic number, and the fixed part of an npy or HDF5 header.
const START_BYTES: u64 = 128;

#[async_trait]
pub trait Source: Send + Sync {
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
pub struct Facts {
    pub shape: Shape,
    /// The files that must lie beside it.
    pub siblings: BTreeSet<String>,
    /// The wanted fields that it has. One that is no text or number is empty.
    pub fields: BTreeMap<String, String>,
    /// Nothing is known of it, since reading it failed.
    pub is_unreadable: bool,
}

impl From<Shape> for Facts {
    fn from(shape: Shape) -> Self {
        Self { shape, ..Self::default() }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Safetensors,
    Npy,
    Hdf5,
    Json,
    Zip,
    Pickle,
    /// The `.metadata` of torch.distributed.checkpoint.
    ShardIndex,
}

fn format_of(name: &str) -> Option<Format> {
    Some(match name.rsplit_once('.')?.1.to_ascii_lowercase().as_str() {
        "safetensors" => Format::Safetensors,
        "npy" => Format::Npy,
        "h5" | "hdf5" => Format::Hdf5,
        "json" => Format::Json,
        "pt" | "pth" | "ckpt" | "bin" | "tar" | "zip" | "npz" | "keras" => Format::Zip,
        "pkl" | "pickle" | "dill" => Format::Pickle,
        "metadata" if name == ".metadata" => Format::ShardIndex,
        _ => return None,
    })
}

pub fn is_known(name: &str) -> bool {
    format_of(name).is_some()
}

/// `wanted` names the fields to read from a JSON or torch file.
pub async fn inspect(name: &str, source: &dyn Source, wanted: &[&str]) -> Result<Facts> {
    let Some(format) = format_of(name) else { return Ok(Facts::default()) };
    let start = source.read(0..source.size().min(START_BYTES)).await?;
    if start.iter().all(|byte| *byte == 0) {
        // `.bin` and `.tar` files of other kinds may well start with zeros.
        let is_raw = !start.is_empty() && (name.ends_with(".bin") || name.ends_with(".tar"));
        return Ok(if is_raw { Shape::Unknown } else { Shape::Blank }.into());
    }
    Ok(match format {
        Format::Safetensors => arrays::safetensors(source, &start).await?.into(),
        Format::Npy => arrays::npy(source, &start).await?.into(),
        Format::Hdf5 => arrays::hdf5(source.size(), &start).into(),
        Format::Json => json::inspect(name, source, wanted).await?,
        Format::Zip | Format::Pickle if starts_like(&start, zip::MAGIC) => {
            zip::inspect(name, source, wanted).await?
        }
        Format::Zip | Format::Pickle if torch::is_legacy(&start) => Facts::default(),
        Format::Zip => Facts::default(),
        Format::Pickle => pickle::ends_well(source, &start).await?.into(),
        Format::ShardIndex => torch::shard_index(source, &start).await?,
    })
}

/// Also true of a file that was cut within its magic number.
fn starts_like(start: &[u8], magic: &[u8]) -> bool {
    start.starts_with(magic) || magic.starts_with(start)
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

fn against_size(size: u64, needed: u64) -> Shape {
    if size < needed { Shape::Torn(format!("has {size} of its {needed} bytes")) } else { Shape::Whole }
}

fn cut_in(part: &str) -> Shape {
    Shape::Torn(format!("ends in the middle of its {part}"))
}
