//! Reads a file through any number of patches at once, so no version in between is ever written. What it gives is not to
//! be trusted before its hashes have been compared.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::path::PathBuf;

use super::frame::{Decoder, HEADER_BYTES, Header};
use super::{FRAME_BYTES, frames, read_file_padded, read_padded};
use crate::disk::open_file::OpenFile;
use crate::disk::sink::Sink;
use crate::error::{Error, Kind, Result};
use crate::model::digest::{BlockHasher, Digest};

/// One patch.
pub struct PatchFiles {
    /// The size of the file that this patch makes.
    pub size: u64,
    /// The patch's pieces in order, each with the file that holds it.
    pub pieces: Vec<(Range<u64>, PathBuf)>,
}

pub struct PatchStack {
    pub base: OpenFile,
    /// The last to be made comes first.
    pub layers: Vec<PatchFiles>,
}

struct OpenPiece {
    file: OpenFile,
    /// Each one's header, and where its body starts.
    frames: Vec<(Header, u64)>,
}

struct Reader<'a> {
    stack: &'a PatchStack,
    decoder: Decoder,
    /// By layer and piece.
    open: HashMap<(usize, usize), OpenPiece>,
}

fn senseless() -> Error {
    Error::new(Kind::Damaged, "a piece of its patch makes no sense")
}

impl PatchStack {
    /// Writes a span of the last version to its place in the sink, and gives the hashes of its blocks.
    pub fn write(&self, span: &Range<u64>, block_size: u64, sink: &Sink) -> Result<Vec<Digest>> {
        let decoder = Decoder::new()
            .map_err(|cause| Error::new(Kind::Other, format!("cannot read a patch: {cause}")))?;
        let mut reader = Reader { stack: self, decoder, open: HashMap::new() };
        let (mut hasher, mut bytes) = (BlockHasher::new(block_size), Vec::new());
        for frame in frames(span) {
            bytes.resize((frame.end - frame.start) as usize, 0);
            sink.prepare(&mut bytes, frame.start)?;
            reader.read(0, frame.start.into(), &mut bytes)?;
            hasher.update(&bytes);
            sink.append(&bytes, frame.start, span.start)?;
        }
        Ok(hasher.finish())
    }
}

impl OpenPiece {
    fn open((span, path): &(Range<u64>, PathBuf)) -> Result<Self> {
        let (file, mut headers, mut offset) = (OpenFile::open_any(path)?, Vec::new(), 0);
        for _ in frames(span) {
            let mut bytes = [0; HEADER_BYTES];
            read_file_padded(&file, offset.into(), &mut bytes)?;
            let (header, body) = (Header::parse(&bytes).ok_or_else(senseless)?, offset + HEADER_BYTES as u64);
            offset = Some(body + header.body_bytes() as u64)
                .filter(|end| *end <= file.size())
                .ok_or_else(senseless)?;
            headers.push((header, body));
        }
        Ok(Self { file, frames: headers })
    }
}

impl Reader<'_> {
    /// Reads from the version of the file that the patch at `depth` makes.
    fn read(&mut self, depth: usize, offset: i128, buffer: &mut [u8]) -> Result<()> {
        let Some(layer) = self.stack.layers.get(depth) else {
            // The sink's failures are the only ones that another base would not mend.
            return read_file_padded(&self.stack.base, offset, buffer)
                .map_err(|error| error.with_kind(Kind::Changed));
        };
        read_padded(layer.size, offset, buffer, |mut offset, mut rest| {
            while !rest.is_empty() {
                let filled = self.read_some(depth, offset, rest)?;
                (offset, rest) = (offset + filled as u64, &mut rest[filled..]);
            }
            Ok(())
        })
    }

    /// Stops at the end of a frame, or of a stretch with no piece. Returns how many bytes it has filled.
    fn read_some(&mut self, depth: usize, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let pieces = &self.stack.layers[depth].pieces;
        let index = pieces.partition_point(|(span, _)| span.end <= offset);
        let up_to = |end: u64| (end - offset).min(buffer.len() as u64) as usize;
        let Some(piece @ (span, _)) = pieces.get(index).filter(|(span, _)| span.start <= offset) else {
            let length = pieces.get(index).map_or(buffer.len(), |(next, _)| up_to(next.start));
            return self.read(depth + 1, offset.into(), &mut buffer[..length]).map(|()| length);
        };
        let (frame, skipped) = ((offset - span.start) / FRAME_BYTES, (offset - span.start) % FRAME_BYTES);
        let length = up_to(span.end.min((offset - skipped).saturating_add(FRAME_BYTES)));
        if let Entry::Vacant(place) = self.open.entry((depth, index)) {
            place.insert(OpenPiece::open(piece)?);
        }
        let shift = self.open[&(depth, index)].frames[frame as usize].0.shift;
        self.read(depth + 1, i128::from(offset) + i128::from(shift), &mut buffer[..length])?;
        let OpenPiece { file, frames } = &self.open[&(depth, index)];
        let (header, start) = &frames[frame as usize];
        let body = file.read(*start..start + header.body_bytes() as u64)?;
        self.decoder.apply(header, &body, skipped as usize, &mut buffer[..length]).ok_or_else(senseless)?;
        Ok(length)
    }
}
