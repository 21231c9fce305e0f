//! Object stores, blind to our format. Keys are relative to the prefix. A call makes one attempt,
//! and an object appears whole or not at all.

#[cfg(test)]
mod conformance;
mod directory;
pub mod interface;
#[cfg(test)]
pub mod memory;
mod payload;
mod s3;
pub mod web;

use std::sync::Arc;

use crate::config::{Settings, StoreUrl};
use crate::error::Result;
pub use interface::{Condition, Etag, Listed, MultipartUpload, Origin, Part, Read, Store};
pub use payload::{Body, ByteCount, Payload};

pub async fn open(url: &StoreUrl, settings: &Settings) -> Result<Arc<dyn Store>> {
    Ok(match url {
        StoreUrl::S3 { bucket, prefix } => Arc::new(s3::S3::connect(bucket, prefix, settings).await?),
        StoreUrl::Directory(root) => Arc::new(directory::Directory::new(root)),
    })
}
