//! Reads an object block by block, in parallel, hashing as it goes. A block that fails its check
//! is read again before it counts as damage, since it may have been spoiled on the way.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::attempts::Watchdog;
use super::budget::Permit;
use super::cache::CachedObject;
use super::handle::{FileOrder, Transfer};
use super::known_blocks::KnownBlocks;
use super::window::Way;
use crate::disk::blocking;
use crate::disk::open_file::{CHUNK_BYTES, OpenFile};
use crate::disk::sink::Sink;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::model::digest::{self, Digest, Hasher};
use crate::model::document::damaged;
use crate::model::manifest::Checksums;
use crate::model::time::spoken;
use crate::retry::Retry;
use crate::store::{Body, Listed, Read};

/// Bytes count as damaged once they have read wrong this often.
pub const READS: usize = 3;

#[derive(Clone, Copy)]
pub enum Expected<'a> {
    Checksums(&'a Checksums),
    /// Only the size is known, as for an object that another program wrote.
    Size(u64),
}

#[derive(Clone)]
enum Output {
    /// The point is to check what the store itself has.
    Nowhere,
    File(Arc<Sink>),
    /// As long as the object.
    Memory(Arc<Mutex<Vec<u8>>>),
}

struct Block {
    key: Arc<str>,
    object_size: u64,
    range: Range<u64>,
    expected: Option<Digest>,
    output: Output,
    cached: Option<Arc<CachedObject>>,
}

#[derive(Clone)]
pub struct Downloader {
    transfer: Transfer,
    on_disk: Arc<KnownBlocks<PathBuf>>,
    order: FileOrder,
}

impl Downloader {
    pub fn new(transfer: &Transfer) -> Self {
        Self::reusing(transfer, KnownBlocks::default())
    }

    pub fn reusing(transfer: &Transfer, on_disk: KnownBlocks<PathBuf>) -> Self {
        Self { transfer: transfer.clone(), on_disk: Arc::new(on_disk), order: FileOrder::default() }
    }

    /// One whose files do not wait for this one's to enter the queue.
    pub fn with_own_order(&self) -> Self {
        Self { order: FileOrder::default(), ..self.clone() }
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
        self.download_to(key, expected, sink.map_or(Output::Nowhere, Output::File)).await
    }

    /// Like `download`, for an object that the caller knows to be small.
    pub async fn read(&self, key: &str, sums: &Checksums) -> Result<Bytes> {
        let memory = Arc::new(Mutex::new(vec![0; sums.size as usize]));
        self.download_to(key, Expected::Checksums(sums), Output::Memory(memory.clone())).await?;
        Ok(std::mem::take(&mut *memory.lock()).into())
    }

    async fn download_to(&self, key: &str, expected: Expected<'_>, output: Output) -> Result<Checksums> {
        let (size, block_size, digests) = match expected {
            Expected::Checksums(sums) => (sums.size, sums.block_size, sums.sha256.as_slice()),
            Expected::Size(size) => {
                (size, digest::block_size_for(size, self.transfer.block_size), [].as_slice())
            }
        };
        let key: Arc<str> = key.into();
        let cached = match expected {
            Expected::Checksums(sums)
                if !matches!(output, Output::Nowhere) && self.transfer.cache.is_some() =>
            {
                Some(Arc::new(CachedObject::new(sums.identity())))
            }
            _ => None,
        };
        let block = |index: usize, range, permit| {
            let expected = digests.get(index).copied();
            self.clone().receive(
                Block {
                    key: key.clone(),
                    object_size: size,
                    range,
                    expected,
                    output: output.clone(),
                    cached: cached.clone(),
                },
                permit,
            )
        };
        Ok(Checksums {
            size,
            block_size,
            sha256: self.transfer.each_block((size, block_size), &self.order, block).await?,
        })
    }

    /// The file's checksums, if the object has the same bytes.
    pub async fn equals(&self, file: &Arc<OpenFile>, object: &Listed) -> Result<Option<Checksums>> {
        if object.size != file.size() {
            return Ok(None);
        }
        let (file, block_size) =
            (file.clone(), digest::block_size_for(file.size(), self.transfer.block_size));
        let sums = blocking(move || file.checksums(block_size)).await?;
        self.download(&object.key, Expected::Checksums(&sums), None).await.tolerate(Kind::Damaged)
    }

    /// Whether the sink has the block by now: from an earlier try, or from an earlier checkpoint's file.
    async fn find_on_disk(&self, block: &Block) -> Result<bool> {
        let (Output::File(sink), Some(expected)) = (block.output.clone(), block.expected) else {
            return Ok(false);
        };
        let (range, donor) =
            (block.range.clone(), self.on_disk.find(block.range.start, 0, &[expected]).cloned());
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
        permit.begin(Way::Down, bytes, bytes).await;
        let (asked, from_cache) = (Instant::now(), Box::pin(self.read_from_cache(&block)).await);
        let wasted = asked.elapsed();
        let digest = match &from_cache {
            Ok(Some(digest)) => *digest,
            _ => self.read_from_store(&block, &mut permit).await?,
        };
        if let (Err(failure), Some(cache)) = (from_cache, &self.transfer.cache) {
            self.transfer.vitals.cache_failures.add(1);
            cache.pause(&failure, wasted);
        }
        self.transfer.meter.advance(bytes);
        permit.end();
        Ok(digest)
    }

    /// `None` if no cache is in use. One that asks the store for a block keeps other readers waiting for all of it, so
    /// the limit is on the whole block, and twice that on a silent store.
    async fn read_from_cache(&self, block: &Block) -> Result<Option<Digest>> {
        let cache = self.transfer.cache.as_ref().filter(|cache| cache.is_in_use());
        let Some((cache, object)) = cache.zip(block.cached.as_ref()) else { return Ok(None) };
        let limit = self.transfer.stall * 2;
        // Only waits for the cache are cut short. A write that was left running could land after the store's good bytes.
        let deadline = Instant::now() + limit;
        let late =
            move |_| Error::new(Kind::TimedOut, format!("it took over {} for one block", spoken(limit)));
        let read = || async {
            let address = timeout_at(deadline, object.address(&*self.transfer.store, &block.key));
            let Some(address) = address.await.map_err(late)?? else { return Ok(None) };
            let body = timeout_at(deadline, cache.get(&address, &block.range)).await.map_err(late)??;
            let in_time = stream::try_unfold(body, move |mut body| async move {
                Ok(timeout_at(deadline, body.try_next()).await.map_err(late)??.map(|chunk| (chunk, body)))
            });
            let digest = self.write_body(block, in_time.boxed(), None).await?;
            if Some(digest) != block.expected {
                return Err(Error::new(Kind::Damaged, "it sent other bytes than the manifest has"));
            }
            self.transfer.vitals.cached_bytes.add(block.range.end - block.range.start);
            Ok(Some(digest))
        };
        Retry::AtOnce(&[Kind::Unreachable], 2).run(read).await
    }

    async fn read_from_store(&self, block: &Block, permit: &mut Permit) -> Result<Digest> {
        let bytes = block.range.end - block.range.start;
        for read in 0..READS {
            if read > 0 {
                permit.begin(Way::Down, bytes, bytes).await;
            }
            let digest = self
                .transfer
                .retry_watched(&block.key, Duration::ZERO, |dog| self.read_block(block, dog))
                .await?;
            if block.expected.is_none_or(|expected| expected == digest) {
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
        let read = Read { range: Some(block.range.clone()), unless: None };
        let object = match dog.guard(self.transfer.store.get(&block.key, read)).await {
            Err(error) if error.kind == Kind::Missing => return Err(damaged(&place(), "it is missing")),
            reply => reply?.ok_or_else(|| self.broken(block))?,
        };
        if object.size != block.object_size {
            return Err(damaged(
                &place(),
                &format!("it has {} bytes, not {}", object.size, block.object_size),
            ));
        }
        self.write_body(block, object.body, Some(dog)).await
    }

    fn broken(&self, block: &Block) -> Error {
        Error::new(
            Kind::Unreachable,
            format!("the read of {} broke off", self.transfer.url.place(&block.key)),
        )
    }

    /// It writes nothing outside the block, whatever the body holds.
    async fn write_body(&self, block: &Block, mut body: Body, dog: Option<Watchdog>) -> Result<Digest> {
        let Range { start, end } = block.range;
        let (mut hasher, mut written, mut received, mut batch) =
            (Hasher::default(), start, start, Vec::<Bytes>::new());
        while let Some(chunk) = match &dog {
            Some(dog) => dog.guard(body.try_next()).await?,
            None => body.try_next().await?,
        } {
            dog.iter().for_each(|dog| dog.moved.add(chunk.len() as u64));
            received += chunk.len() as u64;
            if received > end {
                return Err(self.broken(block));
            }
            batch.push(chunk);
            if received - written >= CHUNK_BYTES || received == end {
                let (chunks, output) = (std::mem::take(&mut batch), block.output.clone());
                let work = move || absorb(hasher, &chunks, &output, start, written);
                hasher =
                    if matches!(block.output, Output::Memory(_)) { work()? } else { blocking(work).await? };
                self.transfer.vitals.downloaded_bytes.add(received - written);
                written = received;
            }
        }
        if written == end { Ok(hasher.finish()) } else { Err(self.broken(block)) }
    }
}

fn absorb(
    mut hasher: Hasher,
    chunks: &[Bytes],
    output: &Output,
    start: u64,
    mut offset: u64,
) -> Result<Hasher> {
    for chunk in chunks {
        hasher.update(chunk);
        match output {
            Output::Nowhere => {}
            Output::File(sink) => sink.append(chunk, offset, start)?,
            Output::Memory(memory) => memory.lock()[offset as usize..][..chunk.len()].copy_from_slice(chunk),
        }
        offset += chunk.len() as u64;
    }
    Ok(hasher)
}
