//! One frame's changes, as three planes under zstd: the gaps between the 16-bit words that differ, and what was added to
//! each one's first and second byte. The work grows with the changes, and damaged input writes only within the frame.

use std::io;

use zstd::bulk::{Compressor, Decompressor};

use super::FRAME_BYTES;

/// The shift, and the stored length of each plane.
pub const HEADER_BYTES: usize = 8 + 3 * 4;
/// The planes hold few repeats, so a higher level finds no more.
const ZSTD_LEVEL: i32 = 1;
/// In the plane of gaps: that many equal words, and no change after them.
const LONG_GAP: u8 = u8::MAX;
/// One byte for each word.
const PLANE_BYTES: usize = FRAME_BYTES as usize / 2;

pub struct Header {
    /// The frame is set against the base's bytes this much further on.
    pub shift: i64,
    lengths: [usize; 3],
}

impl Header {
    /// `None` if it gives a plane more than any can take.
    pub fn parse(bytes: &[u8; HEADER_BYTES]) -> Option<Self> {
        let (shift, lengths) = bytes.split_first_chunk()?;
        let lengths: [[u8; 4]; 3] = lengths.as_chunks().0.try_into().ok()?;
        let lengths = lengths.map(|length| u32::from_le_bytes(length) as usize);
        let fits = lengths.iter().all(|length| *length <= zstd::zstd_safe::compress_bound(PLANE_BYTES));
        fits.then(|| Self { shift: i64::from_le_bytes(*shift), lengths })
    }

    pub fn body_bytes(&self) -> usize {
        self.lengths.iter().sum()
    }
}

pub struct Encoder {
    zstd: Compressor<'static>,
    planes: [Vec<u8>; 3],
}

impl Encoder {
    pub fn new() -> io::Result<Self> {
        Ok(Self { zstd: Compressor::new(ZSTD_LEVEL)?, planes: Default::default() })
    }

    /// Header and body, for two versions of equal length.
    pub fn encode(&mut self, old: &[u8], new: &[u8], shift: i64) -> io::Result<Vec<u8>> {
        self.split(old, new);
        let (mut frame, mut body) = (shift.to_le_bytes().to_vec(), Vec::new());
        for plane in &self.planes {
            let stored = if plane.is_empty() { Vec::new() } else { self.zstd.compress(plane)? };
            frame.extend((stored.len() as u32).to_le_bytes());
            body.extend(stored);
        }
        frame.extend(body);
        Ok(frame)
    }

    fn split(&mut self, old: &[u8], new: &[u8]) {
        self.planes.iter_mut().for_each(Vec::clear);
        let ([gaps, firsts, seconds], mut next_word) = (&mut self.planes, 0);
        let mut compare = |group: usize, old: &[u8; 8], new: &[u8; 8]| {
            let mut differing = u64::from_le_bytes(*old) ^ u64::from_le_bytes(*new);
            while differing != 0 {
                let lane = differing.trailing_zeros() as usize / 16;
                differing &= !(0xFFFF << (16 * lane));
                let (word, long) = (4 * group + lane, usize::from(LONG_GAP));
                gaps.resize(gaps.len() + (word - next_word) / long, LONG_GAP);
                gaps.push(((word - next_word) % long) as u8);
                firsts.push(new[2 * lane].wrapping_sub(old[2 * lane]));
                seconds.push(new[2 * lane + 1].wrapping_sub(old[2 * lane + 1]));
                next_word = word + 1;
            }
        };
        let ((old_groups, old_rest), (new_groups, new_rest)) = (old.as_chunks(), new.as_chunks());
        for (group, (old, new)) in old_groups.iter().zip(new_groups).enumerate() {
            if old != new {
                compare(group, old, new);
            }
        }
        let padded = |rest: &[u8]| std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0));
        compare(new_groups.len(), &padded(old_rest), &padded(new_rest));
    }
}

pub struct Decoder {
    zstd: Decompressor<'static>,
    planes: [Vec<u8>; 3],
}

impl Decoder {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            zstd: Decompressor::new()?,
            planes: std::array::from_fn(|_| Vec::with_capacity(PLANE_BYTES)),
        })
    }

    /// Makes the changes to `bytes`, which lie `skipped` bytes into the frame. `None` if the body makes no sense.
    pub fn apply(
        &mut self,
        header: &Header,
        mut body: &[u8],
        skipped: usize,
        bytes: &mut [u8],
    ) -> Option<()> {
        for (plane, length) in self.planes.iter_mut().zip(header.lengths) {
            let stored = body.split_off(..length)?;
            plane.clear();
            if !stored.is_empty() {
                self.zstd.decompress_to_buffer(stored, plane).ok()?;
            }
        }
        let [gaps, firsts, seconds] = &self.planes;
        let (mut changes, mut at) = (firsts.iter().zip(seconds), 0usize.wrapping_sub(skipped));
        for gap in gaps {
            at = at.wrapping_add(2 * usize::from(*gap));
            if *gap == LONG_GAP {
                continue;
            }
            let (first, second) = changes.next()?;
            for added in [first, second] {
                if let Some(byte) = bytes.get_mut(at) {
                    *byte = byte.wrapping_add(*added);
                }
                at = at.wrapping_add(1);
            }
        }
        Some(())
    }
}
