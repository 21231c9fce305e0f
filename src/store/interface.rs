//! The `Store` trait, and the values that its calls take and give.

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;

use super::payload::{Body, Payload};
use crate::disk::access::Readers;
use crate::error::{Error, Kind, Result};
use crate::model::digest::Digest;

/// An ETag without its quotes.
pub type Etag = String;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    Always,
    Absent,
    Matches(Etag),
    /// An ETag that no object has, to test a store with.
    Impossible,
}

impl Condition {
    pub fn check(&self, current: Option<&Etag>, place: &str) -> Result<()> {
        match self {
            Self::Absent if current.is_some() => {
                Err(Error::new(Kind::Conflict, format!("{place} already exists")))
            }
            Self::Matches(etag) if current != Some(etag) => {
                Err(Error::new(Kind::Conflict, format!("{place} has been replaced")))
            }
            Self::Impossible => Err(Error::new(Kind::Conflict, format!("{place} has another ETag"))),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Read {
    pub range: Option<Range<u64>>,
    /// Ask for the body only if the ETag is no longer this one.
    pub unless: Option<Etag>,
}

impl Read {
    /// The bytes to send of an object of this size, cut at its end as S3 does.
    pub(super) fn span(&self, size: u64, place: &str) -> Result<Range<u64>> {
        match &self.range {
            Some(range) if range.start >= size => {
                Err(Error::new(Kind::Damaged, format!("{place} is shorter than it should be")))
            }
            Some(range) => Ok(range.start..range.end.min(size)),
            None => Ok(0..size),
        }
    }
}

pub struct Object {
    pub etag: Etag,
    /// The size of the whole object, also when a range was read.
    pub size: u64,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub key: String,
    pub size: u64,
    pub etag: Etag,
    pub modified_ns: i64,
}

pub struct ListPage {
    /// In no promised order.
    pub objects: Vec<Listed>,
    pub next: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MultipartUpload {
    pub key: String,
    pub id: String,
}

/// Where an object's bytes come from. In a store that keeps modes, it is open to no more people than they were.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    File(Readers),
    Key(&'a str),
}

#[derive(Clone, Debug)]
pub struct Part {
    /// Counted from 1.
    pub number: u32,
    /// Where it lies in the object.
    pub range: Range<u64>,
}

/// Errors have these kinds: `Missing` for an absent key or upload, `Conflict` for a condition that
/// does not hold, `Damaged` for a range beyond the end, `Unreachable` where another attempt may
/// succeed, `Throttled` where the store asks us to slow down, and `Refused` where it will not.
#[async_trait]
pub trait Store: Send + Sync {
    /// `None` if the object still has the ETag in `read.unless`.
    async fn get(&self, key: &str, read: Read) -> Result<Option<Object>>;
    async fn stat(&self, key: &str) -> Result<Listed>;
    async fn list(&self, prefix: &str, after: Option<String>) -> Result<ListPage>;
    async fn put(&self, key: &str, payload: Payload, condition: Condition) -> Result<Etag>;
    async fn copy(&self, from: &str, to: &str) -> Result<Etag>;
    /// Deleting an absent key succeeds.
    async fn delete(&self, key: &str) -> Result<()>;

    async fn start_upload(&self, key: &str, origin: Origin<'_>) -> Result<MultipartUpload>;
    async fn put_part(&self, upload: &MultipartUpload, part: &Part, payload: Payload) -> Result<Etag>;
    /// Takes the part's bytes from the same range of `from`.
    async fn copy_part(&self, upload: &MultipartUpload, part: &Part, from: &str) -> Result<Etag>;
    async fn finish_upload(
        &self,
        upload: &MultipartUpload,
        parts: &[Etag],
        condition: Condition,
    ) -> Result<Etag>;
    /// Aborting an upload that has ended succeeds.
    async fn abort_upload(&self, upload: &MultipartUpload) -> Result<()>;
    /// The unfinished uploads to exactly this key.
    async fn uploads(&self, key: &str) -> Result<Vec<MultipartUpload>>;

    /// An address at which anyone may read the object for that long. It has `content` in its query, so that a cache can
    /// tell one version of the key from another. `None` if the store has no such addresses.
    async fn signed_address(&self, _key: &str, _content: Digest, _valid: Duration) -> Result<Option<String>> {
        Ok(None)
    }

    /// Whether each object has readers of its own.
    fn keeps_modes(&self) -> bool {
        false
    }

    /// Whether a part's ETag may be the MD5 of its bytes, and finishing an upload checks the ETags.
    fn tags_parts_with_md5(&self) -> bool {
        false
    }

    /// Says whether it was missing. A store with no buckets needs none.
    async fn create_bucket(&self) -> Result<bool> {
        Ok(false)
    }
}

pub(super) fn missing(place: &str) -> Error {
    Error::new(Kind::Missing, format!("{place} does not exist"))
}
