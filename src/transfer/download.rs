//! Reads an object block by block, in parallel, hashing as it goes. A block that fails its check
//! is read again before it counts as damage, since it may have been spoiled on the way.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;

use super::Transfer;
use super::budget::Share;
use super::retry::Watchdog;
use super::window::Way;
use crate::disk::blocking;
use crate::disk::open_file::{CHUNK_BYTES, OpenFile};
use crate::disk::sink::Sink;
use crate::error::{Error, Kind, Result};
use crate::model::digest::{self, Digest, Hasher};
use crate::model::document::damaged;
use crate::model::manifest::Checksums;
use crate::store::Read;

/// Bytes count as damaged once they have read wrong this often.
pub const READS: usize = 3;

#[derive(Clone, Copy)]
pub enum Expected<'a> {
    Checksums(&'a Checksums),
    /// For an object that someone else wrote.
    Size(u64),
}

struct Block {
    key: Arc<str>,
    object_size: u64,
    range: Range<u64>,
    expected: Option<Digest>,
    sink: Option<Arc<Sink>>,
}

impl Transfer {
    /// Without a sink it only hashes. An object that is absent or differs fails as `Damaged`.
    pub async fn download(
        &self,
        key: &str,
        expected: Expected<'_>,
        sink: Option<Arc<Sink>>,
    ) -> Result<Checksums> {
        let (size, block_size, digests) = match expected {
            Expected::Checksums(sums) => (sums.size, sums.block_size, sums.sha256.as_slice()),
            Expected::Size(size) => (size, digest::block_size_for(size, self.part_size), [].as_slice()),
        };
        let key: Arc<str> = key.into();
        let block = |index: usize, range, share| {
            let expected = digests.get(index).copied();
            self.clone().receive(
                Block { key: key.clone(), object_size: size, range, expected, sink: sink.clone() },
                share,
            )
        };
        Ok(Checksums { size, block_size, sha256: self.each_block(size, block_size, block).await? })
    }

    pub(super) async fn holds(&self, key: &str, sums: &Checksums) -> Result<bool> {
        match self.download(key, Expected::Checksums(sums), None).await {
            Err(error) if error.kind == Kind::Damaged => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    /// Whether the sink has the block by now: from an earlier try, or from an earlier checkpoint's file.
    async fn find_on_disk(&self, block: &Block) -> Result<bool> {
        let Some((sink, expected)) = block.sink.clone().zip(block.expected) else { return Ok(false) };
        let (range, donor) = (block.range.clone(), self.known_files.find(block.range.start, expected));
        if donor.is_none() && !sink.may_hold(&range) {
            return Ok(false);
        }
        let vitals = self.vitals.clone();
        blocking(move || {
            if sink.may_hold(&range) && sink.hash(range.clone())? == expected {
                return Ok(true);
            }
            let Some(donor) = donor else { return Ok(false) };
            match OpenFile::open_any(&donor)
                .ok()
                .map(|file| file.copy_into(&sink, range.clone()))
                .transpose()?
                .flatten()
            {
                Some(copied) if copied == expected => vitals.reused_bytes.add(range.end - range.start),
                _ => return Ok(false),
            }
            Ok(true)
        })
        .await
    }

    async fn receive(self, block: Block, mut share: Share) -> Result<Digest> {
        let bytes = block.range.end - block.range.start;
        if let (Some(expected), true) = (block.expected, self.find_on_disk(&block).await?) {
            self.meter.advance(bytes);
            return Ok(expected);
        }
        for _ in 0..READS {
            share.begin(Way::Down, bytes).await;
            let digest =
                self.retry_watched(&block.key, Duration::ZERO, |dog| self.read_block(&block, dog)).await?;
            if block.expected.is_none_or(|expected| expected == digest) {
                self.meter.advance(bytes);
                share.end(Way::Down, bytes);
                return Ok(digest);
            }
        }
        let Range { start, end } = block.range;
        Err(damaged(
            &self.url.place(&block.key),
            &format!("bytes {start} to {end} do not match their SHA-256"),
        ))
    }

    async fn read_block(&self, block: &Block, dog: Watchdog) -> Result<Digest> {
        let place = || self.url.place(&block.key);
        let broken = || Error::new(Kind::Unreachable, format!("the read of {} broke off", place()));
        let read = Read { range: Some(block.range.clone()), unless: None };
        let mut object = match dog.guard(self.store.get(&block.key, read)).await {
            Err(error) if error.kind == Kind::Missing => return Err(damaged(&place(), "it is missing")),
            reply => reply?.ok_or_else(broken)?,
        };
        if object.size != block.object_size {
            return Err(damaged(
                &place(),
                &format!("it has {} bytes, not {}", object.size, block.object_size),
            ));
        }
        let (mut hasher, mut written, mut received) =
            (Hasher::default(), block.range.start, block.range.start);
        let mut batch: Vec<Bytes> = Vec::new();
        while let Some(chunk) = dog.guard(object.body.try_next()).await? {
            dog.pulse.add(chunk.len() as u64);
            received += chunk.len() as u64;
            if received > block.range.end {
                return Err(broken());
            }
            batch.push(chunk);
            if received - written >= CHUNK_BYTES || received == block.range.end {
                let (chunks, sink, start) =
                    (std::mem::take(&mut batch), block.sink.clone(), block.range.start);
                hasher = blocking(move || absorb(hasher, &chunks, sink.as_deref(), start, written)).await?;
                self.vitals.downloaded_bytes.add(received - written);
                written = received;
            }
        }
        if written == block.range.end { Ok(hasher.finish()) } else { Err(broken()) }
    }
}

fn absorb(
    mut hasher: Hasher,
    chunks: &[Bytes],
    sink: Option<&Sink>,
    start: u64,
    mut offset: u64,
) -> Result<Hasher> {
    for chunk in chunks {
        hasher.update(chunk);
        sink.map_or(Ok(()), |sink| sink.append(chunk, offset, start))?;
        offset += chunk.len() as u64;
    }
    Ok(hasher)
}
