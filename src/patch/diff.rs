//! Makes a patch. Each frame is set against the place in the base where it fits best, so a header that has grown, or
//! a tensor that has been added, moves what follows it at no cost.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use super::frame::{Encoder, HEADER_BYTES};
use super::{frames, read_file_padded};
use crate::disk::access::Readers;
use crate::disk::open_file::OpenFile;
use crate::error::{Error, Kind, Result};
use crate::model::digest::{BlockHasher, Digest};

/// The samples come to a megabyte in all, taken from about as many places as a model has layers.
const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 16 * 1024;
/// Enough to tell the right shift from a wrong one.
const PROBE_BYTES: usize = 4096;

pub struct Pair {
    base: Arc<OpenFile>,
    new: Arc<OpenFile>,
    shifts: Vec<i64>,
}

pub struct Diffed {
    /// The hashes of the new version's blocks.
    pub sha256: Vec<Digest>,
    /// Whether the two versions differ in this span. If not, it needs no piece.
    pub differs: bool,
}

/// What a safetensors file gives as the length of its header.
fn header_length(file: &OpenFile) -> Result<Option<i64>> {
    let mut start = [0; 8];
    read_file_padded(file, 0, &mut start)?;
    Ok(Some(i64::from_le_bytes(start)).filter(|length| (1..file.size() as i64).contains(length)))
}

fn failed(cause: io::Error) -> Error {
    Error::new(Kind::Other, format!("cannot write a patch: {cause}"))
}

impl Pair {
    /// A patch tells of both versions.
    pub fn readers(&self) -> Readers {
        self.new.readers.and(self.base.readers)
    }

    pub fn new(base: Arc<OpenFile>, new: Arc<OpenFile>) -> Result<Self> {
        let after_headers = header_length(&base)?.zip(header_length(&new)?).map(|(old, new)| old - new);
        let mut shifts = vec![0];
        for shift in after_headers.into_iter().chain([base.size() as i64 - new.size() as i64]) {
            shifts.extend((!shifts.contains(&shift)).then_some(shift));
        }
        Ok(Self { base, new, shifts })
    }

    /// About how long the patch would be, from a sample.
    pub fn estimate(&self) -> Result<u64> {
        let (mut encoder, mut versions) = (Encoder::new().map_err(failed)?, Default::default());
        let stride = (self.new.size() / SAMPLES).next_multiple_of(8).max(SAMPLE_BYTES);
        let (mut sampled, mut stored) = (0, 0);
        for start in (0..self.new.size()).step_by(stride as usize) {
            let sample = start..self.new.size().min(start + SAMPLE_BYTES);
            sampled += sample.end - sample.start;
            stored += self.encode(&mut encoder, sample, &mut versions)?.len() as u64;
        }
        Ok((u128::from(self.new.size()) * u128::from(stored) / u128::from(sampled.max(1))) as u64)
    }

    /// Writes the piece for a span. Fails as `Changed` if either file may have been written meanwhile.
    pub fn diff(&self, span: &Range<u64>, block_size: u64, piece: &mut dyn Write) -> Result<Diffed> {
        let (mut encoder, mut versions) = (Encoder::new().map_err(failed)?, Default::default());
        let (mut hasher, mut differs) = (BlockHasher::new(block_size), false);
        for frame in frames(span) {
            let encoded = self.encode(&mut encoder, frame, &mut versions)?;
            hasher.update(&versions[1]);
            differs |= encoded != [0; HEADER_BYTES];
            piece.write_all(&encoded).map_err(failed)?;
        }
        self.base.check_closed()?;
        self.new.check_closed().map(|()| Diffed { sha256: hasher.finish(), differs })
    }

    fn encode(
        &self,
        encoder: &mut Encoder,
        range: Range<u64>,
        versions: &mut [Vec<u8>; 2],
    ) -> Result<Vec<u8>> {
        versions.iter_mut().for_each(|bytes| bytes.resize((range.end - range.start) as usize, 0));
        let [old, new] = versions;
        self.new.read_into(range.start, new)?;
        let shift = self.best_shift(range.start, new)?;
        read_file_padded(&self.base, i128::from(range.start) + i128::from(shift), old)?;
        encoder.encode(old, new, shift).map_err(failed)
    }

    fn best_shift(&self, start: u64, new: &[u8]) -> Result<i64> {
        if let [only] = self.shifts[..] {
            return Ok(only);
        }
        // Three probes, since padding or a tensor of zeros fits everywhere.
        let length = new.len().min(PROBE_BYTES);
        let probes = [1, 2, 3].map(|quarter| (new.len() - length) * quarter / 4);
        let (mut old, mut best) = (vec![0; length], (usize::MAX, 0));
        for shift in &self.shifts {
            let mut misses = 0;
            for probe in probes {
                read_file_padded(
                    &self.base,
                    i128::from(start) + probe as i128 + i128::from(*shift),
                    &mut old,
                )?;
                misses += old.iter().zip(&new[probe..]).filter(|(old, new)| old != new).count();
            }
            best = if misses < best.0 { (misses, *shift) } else { best };
        }
        Ok(best.1)
    }
}
