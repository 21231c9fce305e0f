//! Where downloads wait until they are installed. A file's name says which bytes belong in it, so
//! a download that was cut off, even by a crash, goes on from the blocks that it has.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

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
pub struct Staging(Arc<Path>);

impl Staging {
    pub fn of(state: &StateDir) -> Self {
        Self(state.path.join(STAGING).into())
    }

    pub fn path(&self, path: &RelPath, content: Digest) -> PathBuf {
        let mut hasher = Hasher::default();
        hasher.field(path.as_str());
        hasher.update(content.as_bytes());
        let mut file = self.0.join(format!("s{}", hasher.finish()));
        file.shrink_to_fit();
        file
    }

    pub fn piece(&self, piece: &Piece) -> PathBuf {
        self.0.join(format!("p{}", piece.sha256))
    }

    /// The space that it takes, which the next download uses again or frees. It blocks.
    pub fn bytes(&self) -> u64 {
        fs::read_dir(&self.0).into_iter().flatten().flatten().map(|file| bytes_in(&file.path())).sum()
    }

    pub async fn open(&self, file: PathBuf, size: u64) -> Result<Arc<Sink>> {
        self.open_and(file, size, |sink| Ok(Arc::new(sink))).await
    }

    /// Writes a whole file in one go, and leaves its sync to the caller.
    pub async fn put(&self, file: PathBuf, bytes: Bytes) -> Result<()> {
        let size = bytes.len() as u64;
        self.open_and(file, size, move |sink| sink.write_out(&bytes)).await
    }

    async fn open_and<T: Send + 'static>(
        &self,
        file: PathBuf,
        size: u64,
        work: impl FnOnce(Sink) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        loop {
            let (folder, file, work) = (self.0.clone(), file.clone(), work.clone());
            let done = blocking(move || {
                durable::create_private_folder(&folder)?;
                // An earlier run may have got as far as making it read-only.
                fs::set_permissions(&file, Permissions::from_mode(0o600)).if_present("open", &file)?;
                Sink::open(&file, size).inspect(|_| access::inherit_owner(&file))?.map(work).transpose()
            });
            match done.await? {
                Some(outcome) => return Ok(outcome),
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }

    /// Deletes all that is not `wanted`, and gives the files that are left.
    pub async fn keep_only(&self, wanted: impl IntoIterator<Item = PathBuf>) -> Result<HashSet<PathBuf>> {
        let folder = self.0.clone();
        let mut unwanted: HashSet<_> = blocking(move || {
            let files = fs::read_dir(&folder).if_present("list", &folder)?.into_iter().flatten().flatten();
            Ok(files.map(|entry| entry.path()).collect())
        })
        .await?;
        let kept = match unwanted.is_empty() {
            true => return Ok(unwanted),
            false => wanted.into_iter().filter_map(|file| unwanted.take(&file)).collect(),
        };
        let delete = |file: &PathBuf| fs::remove_file(file).if_present("delete", file).map(drop);
        blocking(move || unwanted.iter().try_for_each(delete)).await.map(|()| kept)
    }

    pub async fn clear(&self) -> Result<()> {
        self.keep_only([]).await.map(drop)
    }
}
