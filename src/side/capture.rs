//! Takes one version of a side file. A log may be cut anywhere; any other file is taken only when it is
//! closed and whole, so that a good copy in the bucket is not replaced by half of the next.

use std::sync::Arc;
use std::time::Duration;

use crate::disk::blocking;
use crate::disk::open_file::OpenFile;
use crate::disk::state_dir::StateDir;
use crate::error::{Kind, Result};
use crate::formats::Shape;
use crate::layout::{ESCAPE, files, shape_of};
use crate::model::account::{Cause, NotSafe};
use crate::model::node::{Node, NodeKind};
use crate::model::time;

#[derive(Clone, Copy, Default)]
pub struct CaptureRules {
    /// How long weights must have been left alone.
    pub settle: Duration,
    /// Their writer may have been killed, so only their structure, or their usual size, can show that they are whole.
    pub writer_may_be_killed: bool,
    pub checks_formats: bool,
}

pub enum Capture {
    Taken(Arc<OpenFile>),
    NotYet(NotSafe),
}

impl Capture {
    /// `fault` completes "the file …".
    fn not_yet(node: &Node, cause: Cause, fault: &str) -> Self {
        Self::NotYet(NotSafe::file(cause, node.path.as_str(), fault))
    }

    pub fn open(node: &Node) -> Self {
        Self::not_yet(node, Cause::Incomplete, "is open for writing")
    }
}

/// Fails as `Changed` if the file has gone.
pub async fn capture(state: &Arc<StateDir>, node: &Node, rules: CaptureRules) -> Result<Capture> {
    if let NodeKind::Unusable(why) = &node.kind {
        return Ok(Capture::not_yet(node, Cause::Unreadable, &format!("cannot be taken: {why}")));
    }
    let (path, owner) = (node.path.under(&state.dir), state.clone());
    let is_log = files::only_grows(node);
    let opened = blocking(move || match is_log {
        true => OpenFile::open_so_far(&path)?.inside(&owner.dir).map(Arc::new),
        false => Ok(owner.room.hold(OpenFile::open_any(&path)?.inside(&owner.dir)?)),
    });
    let file = match opened.await {
        Err(error) if error.kind != Kind::Changed => {
            return Ok(Capture::not_yet(node, Cause::Unreadable, &format!("cannot be taken: {error}")));
        }
        opened => opened?,
    };
    if is_log {
        return Ok(Capture::Taken(file));
    }
    if file.has_writer() {
        return Ok(Capture::open(node));
    }
    let node = Node { stamp: file.stamp(), ..node.clone() };
    let rest = if files::is_weights(&node) { rules.settle } else { Duration::ZERO }.max(time::CLOCK_TICKS);
    tokio::time::sleep(rest.saturating_sub(time::known_age(time::to_steady(node.stamp.ctime_ns)))).await;
    judge_closed(state, &node, file, rules).await
}

/// Whether a file that nobody has open is whole. `node` has the file's stamp.
pub async fn judge_closed(
    state: &StateDir,
    node: &Node,
    file: Arc<OpenFile>,
    rules: CaptureRules,
) -> Result<Capture> {
    let (is_weights, Node { path, stamp, .. }) = (files::is_weights(node), node);
    let shape = if rules.checks_formats { shape_of(path.file_name(), &file).await? } else { Shape::Unknown };
    file.check_closed()?;
    let has_usual_size = || {
        state.side.is_usual_size(path, stamp.size)
            || state.ledger().run_files.get(path).is_some_and(|known| known.stamp.size == stamp.size)
    };
    let fault = match shape {
        Shape::Torn(fault) => format!("{fault}; {ESCAPE}"),
        Shape::Blank if stamp.size == 0 => format!("is empty; {ESCAPE}"),
        Shape::Blank if is_weights => format!("has zeros where its header belongs; {ESCAPE}"),
        Shape::Unknown
            if is_weights
                && (rules.writer_may_be_killed || state.side.is_suspect(path, *stamp))
                && !has_usual_size() =>
        {
            "may be half written, since the trainer did not end well; if it is whole, touch it".into()
        }
        _ => return Ok(Capture::Taken(file)),
    };
    Ok(Capture::not_yet(node, Cause::Incomplete, &fault))
}
