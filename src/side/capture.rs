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
use crate::model::node::{Node, NodeKind, Stamp};
use crate::model::time;

#[derive(Clone, Copy, Default)]
pub struct Caution {
    /// How long weights must have been left alone.
    pub settle: Duration,
    /// Their writer may have been killed, so only their structure can show that they are whole.
    pub distrusts_quiet: bool,
    pub checks_formats: bool,
}

pub enum Capture {
    /// With the stamp that the file had for these bytes.
    Taken(Arc<OpenFile>, Stamp),
    /// Completes "the file …".
    Unripe(String),
}

/// Fails as `Changed` if the file has gone.
pub async fn capture(state: &Arc<StateDir>, node: &Node, caution: Caution) -> Result<Capture> {
    if let NodeKind::Unusable(why) = &node.kind {
        return Ok(Capture::Unripe(format!("cannot be taken: {why}")));
    }
    let (path, owner) = (node.path.under(&state.dir), state.clone());
    let is_log = files::only_grows(node);
    let opened = blocking(move || {
        if is_log && owner.is_writable() {
            return OpenFile::copy_so_far(&path, &owner.scratch()?.0.join("copy"));
        }
        OpenFile::open_any(&path).map(|file| (file.stamp(), file)).map(|(stamp, file)| (file, stamp))
    });
    let (file, stamp) = match opened.await {
        Err(error) if error.kind != Kind::Changed => {
            return Ok(Capture::Unripe(format!("cannot be taken: {error}")));
        }
        opened => opened?,
    };
    let file = Arc::new(file);
    if is_log {
        return Ok(Capture::Taken(file, stamp));
    }
    let (is_weights, age) = (
        files::is_weights(&Node { stamp, ..node.clone() }),
        time::known_age(time::to_steady(stamp.ctime_ns)),
    );
    if file.has_writer() {
        return Ok(Capture::Unripe("is open for writing".into()));
    }
    tokio::time::sleep(
        if is_weights { caution.settle } else { Duration::ZERO }.max(time::CLOCK_TICKS).saturating_sub(age),
    )
    .await;
    let shape =
        if caution.checks_formats { shape_of(node.path.file_name(), &file).await? } else { Shape::Unknown };
    file.check_closed()?;
    Ok(match shape {
        Shape::Torn(fault) => Capture::Unripe(format!("{fault}; {ESCAPE}")),
        Shape::Blank if stamp.size == 0 => Capture::Unripe(format!("is empty; {ESCAPE}")),
        Shape::Blank if is_weights => {
            Capture::Unripe(format!("has zeros where its header belongs; {ESCAPE}"))
        }
        Shape::Unknown
            if is_weights && (caution.distrusts_quiet || state.side.is_suspect(&node.path, stamp)) =>
        {
            Capture::Unripe(
                "may be half written, since the trainer was killed or crashed; if it is whole, touch it"
                    .into(),
            )
        }
        _ => Capture::Taken(file, stamp),
    })
}
