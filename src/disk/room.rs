//! Decides whether we may hold a trainer's files open, or keep copies. Both keep disk space in use, so we do it only while
//! the next save fits beside them, and let go of all as soon as it may not.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::blocking;
use super::open_file::OpenFile;
use crate::model::limits::MIB;

/// We assume that the disk may fill this fast, which is more than an array of NVMe drives can write.
const FASTEST_BYTES_PER_SECOND: f64 = 10e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The largest safety margin. It is more than a disk that fast can take between two checks.
const MOST_MARGIN: u64 = 256 * MIB;

pub struct Space {
    pub free: u64,
    /// How much of it is to be left for everything else on the disk.
    pub margin: u64,
}

pub struct Room {
    dir: PathBuf,
    largest_save: AtomicU64,
    open_files_block_deletion: OnceLock<bool>,
    /// A task watches the disk for as long as this is `Some`.
    held: Mutex<Option<Vec<Weak<OpenFile>>>>,
}

impl Room {
    pub fn on(dir: &Path) -> Arc<Self> {
        let (largest_save, open_files_block_deletion, held) = Default::default();
        Arc::new(Self { dir: dir.into(), largest_save, open_files_block_deletion, held })
    }

    pub fn note_save(&self, bytes: u64) {
        self.largest_save.fetch_max(bytes, Relaxed);
    }

    /// The free space beyond what the next save needs, if that save grows by a quarter. It blocks.
    pub fn spare_bytes(&self) -> u64 {
        let Some(Space { free, margin }) = self.space() else { return u64::MAX };
        let save = self.largest_save.load(Relaxed);
        free.saturating_sub(save.saturating_add(save / 4).saturating_add(margin))
    }

    /// `None` where the file system states no size, as some FUSE ones do not. It blocks.
    #[allow(clippy::unnecessary_cast, reason = "macOS counts blocks in 32 bits")]
    pub fn space(&self) -> Option<Space> {
        let disk = nix::sys::statvfs::statvfs(&self.dir).ok().filter(|disk| disk.blocks() > 0)?;
        let [size, free] = [disk.blocks(), disk.blocks_available()]
            .map(|blocks| (blocks as u64).saturating_mul(disk.fragment_size() as u64));
        Some(Space { free, margin: MOST_MARGIN.min(size / 20) })
    }

    /// NFS, SMB and FUSE keep the name of a deleted file that is open, so that `rmtree` fails on its folder. It blocks.
    pub fn open_files_block_deletion(&self) -> bool {
        *self.open_files_block_deletion.get_or_init(|| keeps_names_of_open_files(&self.dir))
    }

    /// Lets go of the file, now or when the disk fills, unless that does no harm. It blocks.
    pub fn hold(self: &Arc<Self>, file: OpenFile) -> Arc<OpenFile> {
        let file = Arc::new(file);
        if !file.is_private() && self.open_files_block_deletion() || self.spare_bytes() == 0 {
            file.let_go();
            return file;
        }
        let mut held = self.held.lock();
        if held.is_none() {
            tokio::spawn(self.clone().watch());
        }
        held.get_or_insert_default().push(Arc::downgrade(&file));
        file
    }

    async fn watch(self: Arc<Self>) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            tokio::time::sleep(pause).await;
            let room = self.clone();
            let Ok(Some(spare)) = blocking(move || Ok(room.look())).await else { return };
            pause = Duration::from_secs_f64(spare as f64 / FASTEST_BYTES_PER_SECOND)
                .clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        }
    }

    /// The spare bytes, or `None` once nothing is held.
    fn look(&self) -> Option<u64> {
        let (spare, mut held) = (self.spare_bytes(), self.held.lock());
        held.iter_mut().for_each(|files| files.retain(|file| file.strong_count() > 0));
        let Some(files) = held.take_if(|files| spare == 0 || files.is_empty()) else { return Some(spare) };
        drop(held);
        files.iter().filter_map(Weak::upgrade).for_each(|file| file.let_go());
        None
    }
}

#[cfg(target_os = "linux")]
fn keeps_names_of_open_files(dir: &Path) -> bool {
    /// From linux/magic.h: NFS, FUSE and virtiofs, SMB in its three versions, 9P, AFS.
    const KINDS: [u32; 7] = [0x6969, 0x6573_5546, 0x517B, 0xFF53_4D42, 0xFE53_4D42, 0x0102_1997, 0x6B41_4653];
    nix::sys::statfs::statfs(dir).is_ok_and(|info| KINDS.contains(&(info.filesystem_type().0 as u32)))
}

#[cfg(not(target_os = "linux"))]
fn keeps_names_of_open_files(dir: &Path) -> bool {
    nix::sys::statfs::statfs(dir).is_ok_and(|info| !["apfs", "hfs"].contains(&info.filesystem_type_name()))
}
