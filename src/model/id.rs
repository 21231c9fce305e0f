//! The names that commits and immutable keys are made from. None can hold a slash, or leave its prefix.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::digest::Digest;
use crate::error::Result;
use crate::host;

/// As git abbreviates.
const SHORTEST_ID: usize = 7;

/// Unique to one attempt at a commit, so keys made from it are never used twice.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct CommitId(String);

impl CommitId {
    pub fn unique() -> Self {
        Self::from_digest(Digest::of(token()))
    }

    pub fn from_digest(digest: Digest) -> Self {
        Self(hex::encode(&digest.as_bytes()[..8]))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_abbreviated_as(&self, text: &str) -> bool {
        text.len() >= SHORTEST_ID && self.0.starts_with(text)
    }
}

impl TryFrom<String> for CommitId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        is_identifier(&text).then_some(Self(text)).ok_or("a commit id holds only letters, digits and '-'")
    }
}

impl fmt::Display for CommitId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn is_identifier(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// A value that no other call, here or elsewhere, returns.
pub fn token() -> String {
    hex::encode(host::current().random_bytes())
}
