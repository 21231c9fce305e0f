//! The symlink that a server loads its model by. It is relative, so that it holds under any mount
//! point, and is swapped by one rename, so that it is never absent.

use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::disk::{access, durable, scan};
use crate::error::{Error, IoContext, Kind, Result};
use crate::model::id;

/// `link` is absolute, or relative to `dir`, which holds the checkpoint `name`.
pub fn point(link: &Path, name: &str, dir: &Path, scratch: &Path) -> Result<()> {
    let link = dir.join(link);
    let folder = link.parent().unwrap_or(dir);
    if scan::inspect(&link)?.is_some_and(|present| !present.is_symlink()) {
        return Err(Error::new(Kind::Usage, format!("{link:?} is there already, and is no symlink"))
            .remedy("move it away, or give --link another name"));
    }
    durable::create_directories(folder)?;
    let (from, root) =
        (fs::canonicalize(folder).at("resolve", folder)?, fs::canonicalize(dir).at("resolve", dir)?);
    let to = root.join(name);
    if from.starts_with(&to) {
        return Err(Error::new(Kind::Usage, format!("{link:?} lies inside the checkpoint {name:?}"))
            .remedy("give --link another place"));
    }
    let common = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    let ups = from.components().skip(common).map(|_| Component::ParentDir);
    let target: PathBuf = ups.chain(to.components().skip(common)).collect();
    if fs::read_link(&link).is_ok_and(|present| present == target) {
        return Ok(());
    }
    // Outside the directory a rename from our scratch space may cross file systems.
    let draft = if from.starts_with(&root) { scratch } else { &from }.join(format!(".link-{}", id::token()));
    std::os::unix::fs::symlink(&target, &draft).at("create the link", &draft)?;
    access::give_to_owner_of(folder, &draft);
    fs::rename(&draft, &link).at("replace", &link)?;
    durable::sync_directory(folder)
}
