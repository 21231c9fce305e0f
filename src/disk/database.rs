//! Copies an SQLite database that a trainer holds open, without taking its locks. The database and its journal or
//! write-ahead log are copied while none of them changes. That is what a crash at that moment would leave, and SQLite
//! recovers from it to its last finished transaction.

use std::sync::Arc;

use super::open_file::OpenFile;
use super::scan;
use super::state_dir::StateDir;
use crate::error::{Error, Kind, Result};
use crate::model::node::Node;

/// From SQLite's description of its file format.
const HEADER: &[u8] = b"SQLite format 3\0";

/// `parts` are sorted by path, so the database comes first. `None` if it is not SQLite's. Fails as `Changed` unless all
/// stay as they were scanned. It blocks.
pub fn copy(state: &StateDir, parts: &[Node], is_small: bool) -> Result<Option<Vec<Arc<OpenFile>>>> {
    let open = |node: &Node| OpenFile::open(&node.path.under(&state.dir), node.stamp)?.inside(&state.dir);
    let originals: Vec<_> = parts.iter().map(open).collect::<Result<_>>()?;
    let Some(main) = originals.first() else { return Ok(None) };
    if main.size() > 0 && main.read(0..main.size().min(HEADER.len() as u64))? != HEADER {
        return Ok(None);
    }
    if !is_small && originals.iter().map(OpenFile::size).sum::<u64>() > state.room.spare_bytes() {
        return Err(Error::new(Kind::Other, "a copy of it would take the room for the next save")
            .remedy("free some disk space, or leave it out with --exclude"));
    }
    let copy = |file: &OpenFile| match is_small {
        true => file.in_memory().map(Arc::new),
        false => Ok(state.room.hold(file.copy_while_open(&state.spare_path()?)?)),
    };
    let copies: Vec<_> = originals.iter().map(copy).collect::<Result<_>>()?;
    // A write within one tick of the clock moves no stamp, so the bytes are read a second time.
    for (node, (original, copy)) in parts.iter().zip(originals.iter().zip(&copies)) {
        let path = node.path.under(&state.dir);
        let is_same = original.hash(0..original.size())? == copy.hash(0..copy.size())?
            && scan::inspect(&path)?.is_some_and(|now| scan::stamp(&now) == node.stamp);
        if !is_same {
            return Err(OpenFile::changed(&path));
        }
    }
    // A journal that the scan missed shows a transaction that has begun to write the database.
    for end in ["-journal", "-wal"] {
        let path = state.dir.join(format!("{}{end}", parts[0].path.as_str()));
        let is_listed = parts.iter().any(|node| node.path.under(&state.dir) == path);
        if !is_listed && scan::inspect(&path)?.is_some() {
            return Err(OpenFile::changed(&path));
        }
    }
    Ok(Some(copies))
}
