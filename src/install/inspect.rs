//! Looks at a path in the synced directory. It counts as present only if all that lead to it are real directories, or the
//! user's link to a folder of checkpoints on another disk. No other link is ever followed.

use std::fs::Metadata;
use std::path::Path;

use crate::disk::{links, scan};
use crate::error::{Error, Result};
use crate::model::path::RelPath;

pub fn within(root: &Path, path: &RelPath) -> Result<Option<Metadata>> {
    let inspect = |path: &RelPath| {
        let full = path.under(root);
        let leads_out = || {
            std::fs::read_link(&full)
                .is_ok_and(|target| target.to_str().is_none_or(|target| !path.link_stays_inside(target)))
        };
        let followed =
            |found: Metadata| links::folder_of_saves(&full, &found).filter(|_| leads_out()).unwrap_or(found);
        Ok::<_, Error>(scan::inspect(&full)?.map(followed))
    };
    for ancestor in path.ancestors() {
        if !inspect(&ancestor)?.is_some_and(|metadata| metadata.is_dir()) {
            return Ok(None);
        }
    }
    inspect(path)
}

/// The files in the folder, at any depth.
pub fn files_in(root: &Path, folder: &str) -> Vec<RelPath> {
    let entries =
        walkdir::WalkDir::new(root.join(folder)).min_depth(1).follow_root_links(false).into_iter().flatten();
    let path = |entry: walkdir::DirEntry| RelPath::new(entry.path().strip_prefix(root).ok()?.to_str()?).ok();
    entries.filter(|entry| entry.file_type().is_file()).filter_map(path).collect()
}
