//! Lists a directory, and follows only the links that lead to checkpoints on another disk. Something that vanishes meanwhile is left out;
//! something that cannot be read is listed as unusable, never dropped.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::links;
use crate::error::{Error, IoContext, Kind, Result};
use crate::model::keys;
use crate::model::manifest::PERMISSION_BITS;
use crate::model::node::{Node, NodeKind, Stamp};
use crate::model::path::RelPath;

/// No link below this many folders is followed, which ends a circle of links.
const DEEPEST_LINK: usize = 6;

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

/// Like `inspect`, but of a link to a file of its maker's it gives that file.
pub fn inspect_file(path: &Path) -> Result<Option<Metadata>> {
    Ok(inspect(path)?.map(|found| links::own_target(path, &found).filter(Metadata::is_file).unwrap_or(found)))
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
    let mut nodes = Vec::new();
    walk(root, (root, None), state_dir, &mut |node| {
        let verdict = visit(node)?;
        nodes.extend(matches!(verdict, Visit::Take).then(|| node.clone()));
        Ok(verdict)
    })?;
    nodes.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    nodes.shrink_to_fit();
    Ok(nodes)
}

/// `top` is the root or a link below it. Behind a link, only the files of its `owner` are listed as readable.
fn walk(
    root: &Path,
    (top, owner): (&Path, Option<u32>),
    state_dir: &Path,
    visit: &mut dyn FnMut(&Node) -> Result<Visit>,
) -> Result<()> {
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
    let mut entries = WalkDir::new(top).min_depth(1).into_iter().filter_entry(is_wanted);
    while let Some(entry) = entries.next() {
        let (is_entered, mut linked) = (entry.as_ref().is_ok_and(|entry| entry.file_type().is_dir()), None);
        let node = match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
            Ok((metadata, path)) if owner.is_some_and(|owner| owner != 0 && owner != metadata.uid()) => {
                let why =
                    format!("{path:?} lies behind a link, and belongs to another user than the link does");
                Node::new(relative(root, &path)?, NodeKind::Unusable(why), 0, Stamp::default())
            }
            Ok((metadata, path)) => {
                let node = describe(root, top, &path, &metadata)?;
                let is_outside = metadata.is_symlink() && matches!(node.kind, NodeKind::Alien(_));
                let may_follow = is_outside && node.path.ancestors().count() < DEEPEST_LINK;
                match may_follow.then(|| links::followed(root, &path, &metadata)).flatten() {
                    Some(target) => {
                        linked = target.is_dir().then(|| (path.clone(), metadata.uid()));
                        describe(root, top, &path, &target)?
                    }
                    None => node,
                }
            }
            Err(failure) => {
                let path = failure.path().unwrap_or(root).to_owned();
                let Err(error) = Err::<(), _>(std::io::Error::from(failure)).if_present("read", &path) else {
                    continue;
                };
                Node::new(relative(root, &path)?, NodeKind::Unusable(error.to_string()), 0, Stamp::default())
            }
        };
        match (visit(&node)?, linked) {
            (Visit::Skip, _) if is_entered => entries.skip_current_dir(),
            (Visit::Take | Visit::OnlyEnter, Some((link, owner))) => {
                walk(root, (&link, Some(owner)), state_dir, visit)?
            }
            _ => {}
        }
    }
    Ok(())
}

fn relative(root: &Path, path: &Path) -> Result<RelPath> {
    RelPath::new(path.strip_prefix(root).unwrap_or(path).to_string_lossy())
        .map_err(|fault| Error::new(Kind::Other, format!("in {root:?}, {fault}")).remedy("rename it"))
}

fn describe(root: &Path, top: &Path, full: &Path, metadata: &Metadata) -> Result<Node> {
    let path = relative(root, full)?;
    let kind = if full.strip_prefix(root).unwrap_or(full).to_str().is_none() {
        NodeKind::Unusable(format!("the name of {full:?} is not UTF-8. To fix: rename it"))
    } else if metadata.is_file() {
        NodeKind::File
    } else if metadata.is_dir() {
        NodeKind::Directory
    } else if metadata.is_symlink() {
        match link_target(root, top, full, &path) {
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
fn link_target(root: &Path, top: &Path, full: &Path, path: &RelPath) -> Option<String> {
    let written = fs::read_link(full).ok()?;
    if let Some(target) = written.to_str().filter(|target| path.link_stays_inside(target)) {
        return Some(target.to_owned());
    }
    let seen_from = |folder: &Path| {
        let inside =
            fs::canonicalize(full).ok()?.strip_prefix(fs::canonicalize(folder).ok()?).ok()?.to_owned();
        Some(folder.strip_prefix(root).ok()?.join(inside))
    };
    // What it names may itself be a link to another disk.
    let as_written = || Some(written.strip_prefix(root).ok()?.to_owned());
    let inside = seen_from(root).or_else(|| seen_from(top)).or_else(as_written)?;
    let to_root: PathBuf = path.ancestors().map(|_| "..").collect();
    to_root.join(inside).to_str().filter(|target| path.link_stays_inside(target)).map(str::to_owned)
}
