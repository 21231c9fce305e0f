//! Reads an object block by block, in parallel, hashing as it goes. A block that fails its check
//! is read again before it counts as damage, since it may have been spoiled on the way.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;

use super::Transfer;
use super::retry::Watchdog;
use crate::disk::blocking;
use crate::disk::open_file::CHUNK_BYTES;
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
        let blocks = digest::blocks(size, block_size).enumerate().map(|(index, range)| {
            let expected = digests.get(index).copied();
            self.clone().receive(Block {
                key: key.clone(),
                object_size: size,
                range,
                expected,
                sink: sink.clone(),
            })
        });
        Ok(Checksums { size, block_size, sha256: self.each(blocks).await? })
    }

    pub(super) async fn holds(&self, key: &str, sums: &Checksums) -> Result<bool> {
        match self.download(key, Expected::Checksums(sums), None).await {
            Err(error) if error.kind == Kind::Damaged => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    async fn receive(self, block: Block) -> Result<Digest> {
        let bytes = block.range.end - block.range.start;
        let _share = self.budget.take(bytes, self.is_modest).await;
        let mut digest = None;
        if let Some(sink) =
            block.sink.clone().filter(|sink| block.expected.is_some() && sink.may_hold(&block.range))
        {
            let range = block.range.clone();
            digest = Some(blocking(move || sink.hash(range)).await?);
        }
        for reads in 0..=READS {
            if let Some(digest) =
                digest.filter(|digest| block.expected.is_none_or(|expected| expected == *digest))
            {
                self.meter.advance(bytes);
                return Ok(digest);
            }
            if reads < READS {
                digest = Some(
                    self.retry_watched(&block.key, Duration::ZERO, |dog| self.read_block(&block, dog))
                        .await?,
                );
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
            received += chunk.len() as u64;
            if received > block.range.end {
                return Err(broken());
            }
            batch.push(chunk);
            if received - written >= CHUNK_BYTES || received == block.range.end {
                let (chunks, sink) = (std::mem::take(&mut batch), block.sink.clone());
                hasher = blocking(move || absorb(hasher, &chunks, sink.as_deref(), written)).await?;
                self.vitals.downloaded_bytes.add(received - written);
                written = received;
            }
        }
        if written == block.range.end { Ok(hasher.finish()) } else { Err(broken()) }
    }
}

fn absorb(mut hasher: Hasher, chunks: &[Bytes], sink: Option<&Sink>, mut offset: u64) -> Result<Hasher> {
    for chunk in chunks {
        hasher.update(chunk);
        sink.map_or(Ok(()), |sink| sink.write(chunk, offset))?;
        offset += chunk.len() as u64;
    }
    Ok(hasher)
}
