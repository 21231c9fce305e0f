//! Looks at a path in the synced directory. It counts as present only if all that lead to it are real directories, so
//! a link that someone put there is never followed.

use std::fs::Metadata;
use std::path::Path;

use crate::disk::scan;
use crate::error::Result;
use crate::model::path::RelPath;

pub fn within(root: &Path, path: &RelPath) -> Result<Option<Metadata>> {
    for ancestor in path.ancestors() {
        if !scan::inspect(&ancestor.under(root))?.is_some_and(|metadata| metadata.is_dir()) {
            return Ok(None);
        }
    }
    scan::inspect(&path.under(root))
}
