//! Formats whose header says how long the file is: safetensors, npy and HDF5.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::shape::{FileBytes, HELD_BYTES, Shape, against_size, cut_in, little_endian, starts_like};
use crate::error::Result;

#[derive(Deserialize)]
struct Tensor {
    /// `__metadata__` has none.
    data_offsets: Option<[u64; 2]>,
}

/// Eight bytes of length, a JSON header of that length, and the tensors.
pub async fn safetensors(source: &dyn FileBytes, start: &[u8]) -> Result<Shape> {
    let Some((length, [first, ..])) = start.split_first_chunk::<8>() else {
        let may_be_length = start.len() == 8 && little_endian(start) <= HELD_BYTES;
        return Ok(if may_be_length { cut_in("header") } else { Shape::Unknown });
    };
    let length = little_endian(length);
    if *first != b'{' || length > HELD_BYTES {
        return Ok(Shape::Unknown);
    }
    if source.size() < 8 + length {
        return Ok(cut_in("header"));
    }
    let Ok(tensors) =
        serde_json::from_slice::<BTreeMap<String, Option<Tensor>>>(&source.read(8..8 + length).await?)
    else {
        return Ok(Shape::Torn("has a header that does not parse".into()));
    };
    let end = tensors.values().flatten().filter_map(|tensor| Some(tensor.data_offsets?[1])).max();
    Ok(against_size(source.size(), end.unwrap_or(0).saturating_add(8 + length)))
}

/// A magic number, a version, a length, a Python dict of that length, and the array.
pub async fn npy(source: &dyn FileBytes, start: &[u8]) -> Result<Shape> {
    if !starts_like(start, b"\x93NUMPY") {
        return Ok(Shape::Unknown);
    }
    let header_at = if start.get(6) == Some(&1) { 10 } else { 12 };
    let Some(length) = start.get(8..header_at).map(little_endian) else { return Ok(cut_in("header")) };
    let data_at = header_at as u64 + length;
    if source.size() < data_at {
        return Ok(cut_in("header"));
    }
    if length > HELD_BYTES {
        return Ok(Shape::Unknown);
    }
    let header = source.read(header_at as u64..data_at).await?;
    let bytes = array_bytes(&String::from_utf8_lossy(&header));
    Ok(bytes.map_or(Shape::Unknown, |bytes| against_size(source.size(), data_at.saturating_add(bytes))))
}

/// `None` for records and pickled objects, whose size the header does not give simply.
fn array_bytes(header: &str) -> Option<u64> {
    let value = |key: &str| Some(header.split_once(key)?.1.trim_start());
    let descr = value("'descr':")?.strip_prefix('\'')?.split(['\'', '[']).next()?;
    let kind_and_size = descr.trim_start_matches(['<', '>', '|', '=']);
    let size: u64 = kind_and_size.get(1..)?.parse().ok()?;
    let item = if kind_and_size.starts_with('U') { size.checked_mul(4)? } else { size };
    let (shape, _) = value("'shape':")?.strip_prefix('(')?.split_once(')')?;
    let mut lengths = shape.split(',').map(str::trim).filter(|length| !length.is_empty());
    lengths.try_fold(item, |bytes, length| bytes.checked_mul(length.parse().ok()?))
}

/// The superblock holds the address of the file's end, and a flag that stays set until it is closed.
pub fn hdf5(size: u64, start: &[u8]) -> Shape {
    if !starts_like(start, b"\x89HDF\r\n\x1a\n") {
        return Shape::Unknown;
    }
    // From the HDF5 file format specification: where the address width, the flags and the addresses lie.
    let (width_at, flags_at, addresses_at) = match start.get(8) {
        Some(0) => (13, 20, 24),
        Some(1) => (13, 20, 28),
        Some(2 | 3) | None => (9, 11, 12),
        Some(_) => return Shape::Unknown,
    };
    let width = start.get(width_at).map_or(0, |width| usize::from(*width));
    let Some(end) = start.get(addresses_at + 2 * width..addresses_at + 3 * width) else {
        return if width > 8 { Shape::Unknown } else { cut_in("header") };
    };
    // Until its first flush a new file's superblock covers only itself, and the data lie beyond.
    let is_unflushed = little_endian(end) <= 2048 && size > 2048;
    if start.get(flags_at).is_some_and(|flags| flags & 1 == 1) || is_unflushed {
        return Shape::Torn("was not closed by its writer".into());
    }
    against_size(size, little_endian(end))
}
