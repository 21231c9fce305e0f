//! Reads an object block by block, in parallel, hashing as it goes. A block that fails its check
//! is read again before it counts as damage, since it may have been spoiled on the way.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;

use super::attempts::Watchdog;
use super::budget::Permit;
use super::handle::Transfer;
use super::known_blocks::KnownBlocks;
use super::window::Way;
use crate::disk::blocking;
use crate::disk::open_file::{CHUNK_BYTES, OpenFile};
use crate::disk::sink::Sink;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::model::digest::{self, Digest, Hasher};
use crate::model::document::damaged;
use crate::model::manifest::Checksums;
use crate::store::{Listed, Read};

/// Bytes count as damaged once they have read wrong this often.
pub const READS: usize = 3;

#[derive(Clone, Copy)]
pub enum Expected<'a> {
    Checksums(&'a Checksums),
    /// Only the size is known, as for an object that another program wrote.
    Size(u64),
}

struct Block {
    key: Arc<str>,
    object_size: u64,
    range: Range<u64>,
    expected: Option<Digest>,
    sink: Option<Arc<Sink>>,
}

#[derive(Clone)]
pub struct Downloader {
    transfer: Transfer,
    on_disk: Arc<KnownBlocks<PathBuf>>,
}

impl Downloader {
    pub fn new(transfer: &Transfer) -> Self {
        Self::reusing(transfer, KnownBlocks::default())
    }

    pub fn reusing(transfer: &Transfer, on_disk: KnownBlocks<PathBuf>) -> Self {
        Self { transfer: transfer.clone(), on_disk: Arc::new(on_disk) }
    }

    pub fn transfer(&self) -> &Transfer {
        &self.transfer
    }

    /// Without a sink it only hashes. An object that is absent or differs fails as `Damaged`.
    pub async fn download(
        &self,
        key: &str,
        expected: Expected<'_>,
        sink: Option<Arc<Sink>>,
    ) -> Result<Checksums> {
        let (size, block_size, digests) = match expected {
            Expected::Checksums(sums) => (sums.size, sums.block_size, sums.sha256.as_slice()),
            Expected::Size(size) => {
                (size, digest::block_size_for(size, self.transfer.part_size), [].as_slice())
            }
        };
        let key: Arc<str> = key.into();
        let block = |index: usize, range, permit| {
            let expected = digests.get(index).copied();
            self.clone().receive(
                Block { key: key.clone(), object_size: size, range, expected, sink: sink.clone() },
                permit,
            )
        };
        Ok(Checksums { size, block_size, sha256: self.transfer.each_block(size, block_size, block).await? })
    }

    /// The file's checksums, if the object has the same bytes.
    pub async fn equals(&self, file: &Arc<OpenFile>, object: &Listed) -> Result<Option<Checksums>> {
        if object.size != file.size() {
            return Ok(None);
        }
        let (file, block_size) = (file.clone(), digest::block_size_for(file.size(), self.transfer.part_size));
        let sums = blocking(move || file.checksums(block_size)).await?;
        self.download(&object.key, Expected::Checksums(&sums), None).await.tolerate(Kind::Damaged)
    }

    /// Whether the sink has the block by now: from an earlier try, or from an earlier checkpoint's file.
    async fn find_on_disk(&self, block: &Block) -> Result<bool> {
        let Some((sink, expected)) = block.sink.clone().zip(block.expected) else { return Ok(false) };
        let (range, donor) = (block.range.clone(), self.on_disk.find(block.range.start, expected));
        if donor.is_none() && !sink.may_hold(&range) {
            return Ok(false);
        }
        let vitals = self.transfer.vitals.clone();
        blocking(move || {
            if sink.may_hold(&range) && sink.hash(range.clone())? == expected {
                return Ok(true);
            }
            let Some(donor) = donor else { return Ok(false) };
            match OpenFile::open_any(&donor)
                .ok()
                .map(|file| sink.copy_from(&file, range.clone()))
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

    async fn receive(self, block: Block, mut permit: Permit) -> Result<Digest> {
        let bytes = block.range.end - block.range.start;
        if let (Some(expected), true) = (block.expected, self.find_on_disk(&block).await?) {
            self.transfer.meter.advance(bytes);
            return Ok(expected);
        }
        for _ in 0..READS {
            permit.begin(Way::Down, bytes).await;
            let digest = self
                .transfer
                .retry_watched(&block.key, Duration::ZERO, |dog| self.read_block(&block, dog))
                .await?;
            if block.expected.is_none_or(|expected| expected == digest) {
                self.transfer.meter.advance(bytes);
                permit.end(Way::Down, bytes);
                return Ok(digest);
            }
        }
        let Range { start, end } = block.range;
        Err(damaged(
            &self.transfer.url.place(&block.key),
            &format!("bytes {start} to {end} do not match their SHA-256"),
        ))
    }

    async fn read_block(&self, block: &Block, dog: Watchdog) -> Result<Digest> {
        let place = || self.transfer.url.place(&block.key);
        let broken = || Error::new(Kind::Unreachable, format!("the read of {} broke off", place()));
        let read = Read { range: Some(block.range.clone()), unless: None };
        let mut object = match dog.guard(self.transfer.store.get(&block.key, read)).await {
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
            dog.moved.add(chunk.len() as u64);
            received += chunk.len() as u64;
            if received > block.range.end {
                return Err(broken());
            }
            batch.push(chunk);
            if received - written >= CHUNK_BYTES || received == block.range.end {
                let (chunks, sink, start) =
                    (std::mem::take(&mut batch), block.sink.clone(), block.range.start);
                hasher = blocking(move || absorb(hasher, &chunks, sink.as_deref(), start, written)).await?;
                self.transfer.vitals.downloaded_bytes.add(received - written);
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
