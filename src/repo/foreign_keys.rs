//! The keys that another program had written when a holder took account of the prefix. None is ever pruned.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::prefix::Repo;
use crate::error::Result;
use crate::model::head::Head;
use crate::model::limits;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ForeignKeys {
    /// Keys whose bytes an adopted commit keeps.
    pub adopted: BTreeSet<String>,
    pub other: BTreeSet<String>,
    #[serde(skip)]
    pub rescued: BTreeSet<String>,
}

impl ForeignKeys {
    pub async fn read(repo: &Repo, head: &Head) -> Result<ForeignKeys> {
        let Some(link) = &head.found else { return Ok(ForeignKeys::default()) };
        repo.read_document(&link.name.document_key(), Some(link.sha256), limits::MANIFEST_BYTES).await
    }

    pub fn is_adopted(&self, key: &str) -> bool {
        self.adopted.contains(key)
    }

    pub fn contains(&self, key: &str) -> bool {
        self.adopted.contains(key) || self.other.contains(key)
    }
}
