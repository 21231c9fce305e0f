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
    /// Completes "the file …".
    NotYet(String),
}

/// Fails as `Changed` if the file has gone.
pub async fn capture(state: &Arc<StateDir>, node: &Node, rules: CaptureRules) -> Result<Capture> {
    if let NodeKind::Unusable(why) = &node.kind {
        return Ok(Capture::NotYet(format!("cannot be taken: {why}")));
    }
    let (path, owner) = (node.path.under(&state.dir), state.clone());
    let is_log = files::only_grows(node);
    let opened = blocking(move || match is_log {
        true => OpenFile::open_so_far(&path)?.inside(&owner.dir).map(Arc::new),
        false => Ok(owner.room.hold(OpenFile::open_any(&path)?.inside(&owner.dir)?)),
    });
    let file = match opened.await {
        Err(error) if error.kind != Kind::Changed => {
            return Ok(Capture::NotYet(format!("cannot be taken: {error}")));
        }
        opened => opened?,
    };
    let stamp = file.stamp();
    if is_log {
        return Ok(Capture::Taken(file));
    }
    let (is_weights, age) = (
        files::is_weights(&Node { stamp, ..node.clone() }),
        time::known_age(time::to_steady(stamp.ctime_ns)),
    );
    if file.has_writer() {
        return Ok(Capture::NotYet("is open for writing".into()));
    }
    tokio::time::sleep(
        if is_weights { rules.settle } else { Duration::ZERO }.max(time::CLOCK_TICKS).saturating_sub(age),
    )
    .await;
    let shape =
        if rules.checks_formats { shape_of(node.path.file_name(), &file).await? } else { Shape::Unknown };
    file.check_closed()?;
    Ok(match shape {
        Shape::Torn(fault) => Capture::NotYet(format!("{fault}; {ESCAPE}")),
        Shape::Blank if stamp.size == 0 => Capture::NotYet(format!("is empty; {ESCAPE}")),
        Shape::Blank if is_weights => {
            Capture::NotYet(format!("has zeros where its header belongs; {ESCAPE}"))
        }
        Shape::Unknown
            if is_weights
                && (rules.writer_may_be_killed || state.side.is_suspect(&node.path, stamp))
                && !state.side.is_usual_size(&node.path, stamp.size) =>
        {
            Capture::NotYet(
                "may be half written, since the trainer did not end well; if it is whole, touch it".into(),
            )
        }
        _ => Capture::Taken(file),
    })
}
