//! The JSON documents that we store. Each carries the oldest format that can read it, which is
//! checked before anything else; unknown fields are ignored.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::keys::Name;
use super::text::shortened;
use crate::error::{Error, Kind, Result};

pub const FIRST_FORMAT: u32 = 1;
/// Only head is ever written in this one, and only while it needs to be.
pub const NEWEST_FORMAT: u32 = 2;
const SEAL: &str = ",\"seal\":\"";

/// Names an immutable document, with the hash of its bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub name: Name,
    pub sha256: Digest,
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    format: u32,
    #[serde(flatten)]
    body: &'a T,
}

#[derive(Deserialize)]
struct FormatField {
    format: u32,
}

pub fn encode<T: Serialize>(body: &T) -> Result<Vec<u8>> {
    encode_as(FIRST_FORMAT, body)
}

/// Like `encode`, for a document that is too large to hold twice.
pub fn write<T: Serialize>(body: &T, to: impl std::io::Write) -> std::io::Result<()> {
    Ok(serde_json::to_writer(to, &Versioned { format: FIRST_FORMAT, body })?)
}

fn encode_as<T: Serialize>(format: u32, body: &T) -> Result<Vec<u8>> {
    serde_json::to_vec(&Versioned { format, body })
        .map_err(|cause| Error::new(Kind::Other, format!("cannot encode a document: {cause}")))
}

/// For a document whose hash no link holds: its last field is the SHA-256 of the bytes before it.
pub fn encode_sealed<T: Serialize>(body: &T) -> Result<Vec<u8>> {
    encode_sealed_as(FIRST_FORMAT, body)
}

pub fn encode_sealed_as<T: Serialize>(format: u32, body: &T) -> Result<Vec<u8>> {
    let mut bytes = encode_as(format, body)?;
    bytes.pop();
    let seal = Digest::of(&bytes);
    bytes.extend(format!("{SEAL}{seal}\"}}").bytes());
    Ok(bytes)
}

/// The bytes that the seal covers, and the seal.
fn seal_of(bytes: &[u8]) -> Option<(&[u8], &[u8; 64])> {
    let (before, seal) = bytes.trim_ascii_end().strip_suffix(b"\"}")?.split_last_chunk()?;
    Some((before.strip_suffix(SEAL.as_bytes())?, seal))
}

/// A document without a seal passes, so that one can be repaired by hand.
fn has_broken_seal(bytes: &[u8]) -> bool {
    seal_of(bytes).is_some_and(|(body, seal)| Digest::of(body).to_string().as_bytes() != seal)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8], place: &str) -> Result<T> {
    let bytes = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes);
    let malformed = |cause: serde_json::Error| {
        let cause = cause.to_string();
        damaged(place, shortened(&cause, 400))
    };
    let FormatField { format } = serde_json::from_slice(bytes).map_err(malformed)?;
    if format <= NEWEST_FORMAT && has_broken_seal(bytes) {
        return Err(damaged(place, "it does not match its seal"));
    }
    if format > NEWEST_FORMAT {
        let message =
            format!("{place} is in format {format}, and this ckpt-sync reads up to format {NEWEST_FORMAT}");
        return Err(Error::new(Kind::Other, message).remedy("upgrade ckpt-sync"));
    }
    serde_json::from_slice(bytes).map_err(malformed)
}

/// For a document that nobody repairs by hand, so that a spoiled seal does not pass for none.
pub fn decode_sealed<T: DeserializeOwned>(bytes: &[u8], place: &str) -> Result<T> {
    let body = decode(bytes, place)?;
    seal_of(bytes).map(|_| body).ok_or_else(|| damaged(place, "it has no seal"))
}

pub fn damaged(place: &str, fault: &str) -> Error {
    Error::new(Kind::Damaged, format!("{place} is damaged: {fault}"))
}
