//! Stands in for the periodic scans of a directory that is too large to scan that often. It looks only where a save
//! would show, and decides nothing but when the next scan comes.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::disk::scan;
use crate::layout::files;
use crate::model::node::{Node, NodeKind, Stamp};

/// A directory that stands still is scanned for one part in this many of the time.
const REST_FACTOR: u32 = 100;
/// How many folders are checked, and how many files. That takes about a millisecond on a local disk.
const SPOTS: usize = 256;

/// How long the next scan may wait while the spots stand still. The wait grows with the time that they have `stood_still`,
/// so what a scan concludes from that time comes at most twice as late.
pub fn rest(scan_took: Duration, stood_still: Duration) -> Duration {
    scan_took.saturating_mul(REST_FACTOR).min(stood_still)
}

#[derive(Default, PartialEq)]
pub struct Spots(Vec<(PathBuf, Option<Stamp>)>);

impl Spots {
    /// For folders that no scan lists. Call it before the scan, so that no change falls between the two. It blocks.
    pub fn of_folders(folders: Vec<PathBuf>) -> Self {
        let spot = |folder: PathBuf| {
            let stamp = fs::metadata(&folder).ok().as_ref().map(scan::stamp);
            (folder, stamp)
        };
        Self(folders.into_iter().map(spot).collect())
    }

    /// Adds the folders and the files that changed last. A log says nothing of a save, and travels without a scan.
    pub fn with_latest(mut self, nodes: &[Node], root: &Path) -> Self {
        for kind in [NodeKind::Directory, NodeKind::File] {
            let mut latest: Vec<_> = nodes.iter().filter(|node| node.kind == kind).collect();
            latest.sort_by_key(|node| Reverse(node.changed_ns));
            let telling = latest.into_iter().filter(|node| !node.is_file() || !files::is_log(node));
            self.0.extend(telling.take(SPOTS).map(|node| (node.path.under(root), Some(node.stamp))));
        }
        self
    }

    /// It blocks.
    pub fn stand_still(&self) -> bool {
        self.0.iter().all(|(path, stamp)| fs::metadata(path).ok().as_ref().map(scan::stamp) == *stamp)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_save_or_a_rewrite_shows_and_a_growing_log_does_not() {
        let shows = |change: &str| {
            let dir = tempfile::tempdir().unwrap();
            let write = |path: &str, text| {
                fs::create_dir_all(dir.path().join(path).parent().unwrap()).unwrap();
                fs::write(dir.path().join(path), text).unwrap();
            };
            (0..2 * SPOTS).for_each(|shard| write(&format!("run/step-1/{shard}.bin"), "old"));
            std::thread::sleep(crate::model::time::CLOCK_TICKS);
            ["latest", "train.log"].into_iter().for_each(|path| write(path, "old"));
            let folders = Spots::of_folders(vec![dir.path().into()]);
            let nodes = scan::scan(dir.path(), Path::new(""), |_| Ok(scan::Visit::Take)).unwrap();
            let spots = folders.with_latest(&nodes, dir.path());
            std::thread::sleep(crate::model::time::CLOCK_TICKS);
            write(change, "newer");
            !spots.stand_still()
        };
        let changes = ["run/step-2/0.bin", "run/step-1/late.bin", ".finished", "latest", "train.log"];
        assert_eq!(changes.map(shows), [true, true, true, true, false]);
    }

    #[test]
    fn only_a_slow_scan_of_a_still_directory_earns_a_long_rest() {
        let seconds = |took, still| rest(Duration::from_millis(took), Duration::from_secs(still)).as_secs();
        assert_eq!([seconds(2, 3600), seconds(2000, 7), seconds(2000, 3600)], [0, 7, 200]);
    }
}
