//! The difference between two versions of a file, made and applied a frame at a time. Any bytes give a patch that
//! restores them exactly; only its size depends on what they are. Functions here block.

mod apply;
mod diff;
mod frame;
#[cfg(test)]
mod tests;

use std::ops::Range;

use crate::disk::open_file::OpenFile;
use crate::error::Result;
use crate::model::digest;
use crate::model::limits::MIB;
pub use apply::{PatchFiles, PatchStack};
pub use diff::Pair;

/// Part of the format. Large enough that a frame's code tables cost little.
const FRAME_BYTES: u64 = MIB;
/// Both versions of a frame, its planes at their longest, and zstd's tables.
pub const WORKING_BYTES: u64 = 6 * MIB;
/// Even a small model is cut into this many spans, to keep cores and connections busy.
const LEAST_SPANS: u64 = 16;
/// A span this long gives about 400 kB of patch where one value in a hundred has changed.
const LONGEST_SPAN: u64 = 64 * MIB;

/// The runs of whole blocks that a file is cut into, each the work of one core.
pub fn spans(size: u64, block_size: u64) -> impl Iterator<Item = Range<u64>> + Send + use<> {
    let blocks = (size / LEAST_SPANS).min(LONGEST_SPAN) / block_size;
    digest::blocks(size, blocks.max(1) * block_size)
}

fn frames(span: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
    let start = span.start;
    digest::blocks(span.end - start, FRAME_BYTES).map(move |frame| start + frame.start..start + frame.end)
}

/// Fills `buffer` from `offset` on, by `read` where that lies within `size` and with zeros elsewhere.
fn read_padded(
    size: u64,
    offset: i128,
    buffer: &mut [u8],
    read: impl FnOnce(u64, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let within = |position: i128| (position - offset).clamp(0, buffer.len() as i128) as usize;
    let (from, to) = (within(0), within(size.into()));
    buffer[..from].fill(0);
    buffer[to..].fill(0);
    if from == to { Ok(()) } else { read((offset + from as i128) as u64, &mut buffer[from..to]) }
}

fn read_file_padded(file: &OpenFile, offset: i128, buffer: &mut [u8]) -> Result<()> {
    read_padded(file.size(), offset, buffer, |offset, buffer| file.read_into(offset, buffer))
}
