//! Where downloads wait until they are installed. A file's name says which bytes belong in it, so
//! a download that was cut off, even by a crash, goes on from the blocks that it has.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::sink::Sink;
use super::state_dir::{STAGING, StateDir};
use super::{access, blocking, durable};
use crate::error::{IoContext, Result};
use crate::model::digest::{Digest, Hasher};
use crate::model::manifest::Piece;
use crate::model::path::RelPath;

/// The unit of `st_blocks`.
const BLOCK_BYTES: u64 = 512;

/// How much has been written into a staged file, whose blocks arrive in any order.
pub fn bytes_in(file: &Path) -> u64 {
    fs::symlink_metadata(file).map_or(0, |file| file.len().min(file.blocks().saturating_mul(BLOCK_BYTES)))
}

#[derive(Clone)]
pub struct Staging(PathBuf);

impl Staging {
    pub fn of(state: &StateDir) -> Self {
        Self(state.path.join(STAGING))
    }

    pub fn path(&self, path: &RelPath, content: Digest) -> PathBuf {
        let mut hasher = Hasher::default();
        hasher.field(path.as_str());
        hasher.update(content.as_bytes());
        self.0.join(format!("s{}", hasher.finish()))
    }

    pub fn piece(&self, piece: &Piece) -> PathBuf {
        self.0.join(format!("p{}", piece.sha256))
    }

    /// The space that it takes, which the next download uses again or frees. It blocks.
    pub fn bytes(&self) -> u64 {
        fs::read_dir(&self.0).into_iter().flatten().flatten().map(|file| bytes_in(&file.path())).sum()
    }

    pub async fn open(&self, file: PathBuf, size: u64) -> Result<Arc<Sink>> {
        loop {
            let (folder, file) = (self.0.clone(), file.clone());
            let opened = blocking(move || {
                durable::create_private_folder(&folder)?;
                // An earlier run may have got as far as making it read-only.
                fs::set_permissions(&file, Permissions::from_mode(0o600)).if_present("open", &file)?;
                Sink::open(&file, size).inspect(|_| access::inherit_owner(&file))
            });
            match opened.await? {
                Some(sink) => return Ok(Arc::new(sink)),
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }

    pub async fn keep_only(&self, wanted: HashSet<PathBuf>) -> Result<()> {
        let folder = self.0.clone();
        blocking(move || {
            let files = fs::read_dir(&folder).if_present("list", &folder)?.into_iter().flatten().flatten();
            let mut unwanted = files.map(|entry| entry.path()).filter(|file| !wanted.contains(file));
            unwanted.try_for_each(|file| fs::remove_file(&file).if_present("delete", &file).map(drop))
        })
        .await
    }

    pub async fn clear(&self) -> Result<()> {
        self.keep_only(HashSet::new()).await
    }
}
