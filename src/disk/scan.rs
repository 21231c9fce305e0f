//! Lists a directory without following links. Something that vanishes meanwhile is left out;
//! something that cannot be read is listed as unusable, never dropped.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::error::{Error, IoContext, Kind, Result};
use crate::model::keys;
use crate::model::manifest::PERMISSION_BITS;
use crate::model::node::{Node, NodeKind, Stamp};
use crate::model::path::RelPath;

pub fn stamp(metadata: &Metadata) -> Stamp {
    let nanos = |seconds: i64, nanos: i64| seconds.saturating_mul(1_000_000_000).saturating_add(nanos);
    Stamp {
        inode: metadata.ino(),
        size: metadata.len(),
        mtime_ns: nanos(metadata.mtime(), metadata.mtime_nsec()),
        ctime_ns: nanos(metadata.ctime(), metadata.ctime_nsec()),
    }
}

pub fn inspect(path: &Path) -> Result<Option<Metadata>> {
    fs::symlink_metadata(path).if_present("inspect", path)
}

pub enum Visit {
    Take,
    /// Leaves out the entry, and all that is inside it.
    Skip,
    OnlyEnter,
}

/// What `visit` takes of everything under `root` but `state_dir`, sorted by path. It sees a folder right before what
/// is inside. A missing root is empty.
pub fn scan(
    root: &Path,
    state_dir: &Path,
    mut visit: impl FnMut(&Node) -> Result<Visit>,
) -> Result<Vec<Node>> {
    if fs::read_dir(root).if_present("list", root)?.is_none() {
        return Ok(Vec::new());
    }
    let is_wanted = |entry: &DirEntry| {
        let name = entry.file_name().as_encoded_bytes();
        let belongs_to_the_volume = entry.depth() == 1 && name == b"lost+found";
        // NFS and libfuse rename a deleted file like this for as long as it is open.
        let is_deleted = name
            .strip_prefix(b".nfs")
            .or(name.strip_prefix(b".fuse_hidden"))
            .is_some_and(|id| id.len() >= 16 && id.iter().all(u8::is_ascii_hexdigit));
        name != keys::PRIVATE.as_bytes() && entry.path() != state_dir && !belongs_to_the_volume && !is_deleted
    };
    let (mut nodes, mut entries) =
        (Vec::new(), WalkDir::new(root).min_depth(1).into_iter().filter_entry(is_wanted));
    while let Some(entry) = entries.next() {
        let is_entered = entry.as_ref().is_ok_and(|entry| entry.file_type().is_dir());
        let node = match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
            Ok((metadata, path)) => describe(root, &path, &metadata)?,
            Err(failure) => {
                let path = failure.path().unwrap_or(root).to_owned();
                let Err(error) = Err::<(), _>(std::io::Error::from(failure)).if_present("read", &path) else {
                    continue;
                };
                Node::new(relative(root, &path)?, NodeKind::Unusable(error.to_string()), 0, Stamp::default())
            }
        };
        match visit(&node)? {
            Visit::Take => nodes.push(node),
            Visit::Skip if is_entered => entries.skip_current_dir(),
            Visit::Skip | Visit::OnlyEnter => {}
        }
    }
    nodes.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(nodes)
}

fn relative(root: &Path, path: &Path) -> Result<RelPath> {
    RelPath::new(path.strip_prefix(root).unwrap_or(path).to_string_lossy())
        .map_err(|fault| Error::new(Kind::Other, format!("in {root:?}, {fault}")).remedy("rename it"))
}

fn describe(root: &Path, full: &Path, metadata: &Metadata) -> Result<Node> {
    let path = relative(root, full)?;
    let kind = if full.strip_prefix(root).unwrap_or(full).to_str().is_none() {
        NodeKind::Unusable(format!("the name of {full:?} is not UTF-8. To fix: rename it"))
    } else if metadata.is_file() {
        NodeKind::File
    } else if metadata.is_dir() {
        NodeKind::Directory
    } else if metadata.is_symlink() {
        match link_target(root, full, &path) {
            Some(target) => NodeKind::Symlink(target),
            None => NodeKind::Alien("a link that leads out of the directory"),
        }
    } else {
        NodeKind::Alien("a socket, pipe or device")
    };
    Ok(node(path, kind, metadata))
}

pub fn node(path: RelPath, kind: NodeKind, metadata: &Metadata) -> Node {
    Node::new(path, kind, metadata.mode() & PERMISSION_BITS, stamp(metadata))
}

/// A link to something inside the directory becomes relative, so that it holds wherever it lands.
fn link_target(root: &Path, full: &Path, path: &RelPath) -> Option<String> {
    let written = fs::read_link(full).ok()?;
    if let Some(target) = written.to_str().filter(|target| path.link_stays_inside(target)) {
        return Some(target.to_owned());
    }
    let resolved = fs::canonicalize(full).ok()?;
    let inside = resolved.strip_prefix(fs::canonicalize(root).ok()?).ok()?;
    let to_root: PathBuf = path.ancestors().map(|_| "..").collect();
    to_root.join(inside).to_str().filter(|target| path.link_stays_inside(target)).map(str::to_owned)
}
