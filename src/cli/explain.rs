//! `explain`. It needs no store, and is safe beside a running trainer and publisher.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use serde_json::json;

use super::output;
use crate::config::{Settings, SyncSpec};
use crate::disk::state_dir::{self, StateDir};
use crate::error::{Error, Kind, Result};
use crate::layout::{Checkpoint, Layout, Status, Tree, files};
use crate::model::text::MOST_NAMED;
use crate::publish;
use crate::retry::Retry;

/// A scan fails if a file changes under it, so it is repeated until the trainer pauses.
const UNTIL_STILL: Retry = Retry::Every(&[Kind::Changed], 100, Duration::from_millis(50));

pub async fn explain(dir: &Path, settings: &Settings, syncs: &[SyncSpec]) -> Result<u8> {
    let refuse =
        |fault: &str, remedy: &str| Error::new(Kind::Usage, format!("{dir:?} {fault}")).remedy(remedy);
    if !dir.is_dir() {
        return Err(refuse("is not a directory", "name the directory that the trainer saves into"));
    }
    let is_for_dir = |sync: &&SyncSpec| state_dir::absolute(&sync.dir).ok() == state_dir::absolute(dir).ok();
    let settings = match syncs.iter().find(is_for_dir) {
        Some(sync) => &sync.settings,
        None if syncs.is_empty() => settings,
        None => return Err(refuse("is in no sync of the file", "name it as the file does, or leave -c out")),
    };
    let state = Arc::new(StateDir::read_only(dir, settings, None)?);
    let (tree, survey) = UNTIL_STILL.run(|| publish::explain(&state, settings)).await?;
    let members = survey.members();
    let side_files =
        publish::side_files(&tree, &survey, settings, &state.dir).into_iter().map(|node| &node.path);
    let side_files: Vec<_> = side_files.filter(|path| !members.contains(path)).collect();
    let left_out: Vec<_> =
        files::weights(tree.nodes()).map(|node| &node.path).filter(|path| !members.contains(path)).collect();
    let newest_first = || survey.series.iter().flat_map(|series| series.checkpoints.iter().rev());

    let layout = match survey.layout() {
        None if !settings.has_checkpoints() => "none, so every file is a side file".into(),
        None => "none yet, since nothing here looks like weights; --layout files takes any file".into(),
        Some(layout) if layout.is_snapshot() => {
            format!("{}, the whole directory as one snapshot", layout.name())
        }
        Some(Layout::Numbered) => "numbered, with the habits learned from the saves".into(),
        Some(layout) => layout.name().into(),
    };
    let mut lines = vec![format!("layout: {layout}")];
    let row = |checkpoint: &Checkpoint| {
        let verdict = match &checkpoint.status {
            Status::Current if !checkpoint.leads => {
                format!("complete, and the newest of its series; {}", checkpoint.evidence)
            }
            Status::Current => format!("complete, and the one to resume from; {}", checkpoint.evidence),
            Status::Earlier => format!("complete; {}", checkpoint.evidence),
            Status::Unconfirmed => {
                format!("unconfirmed: {}", checkpoint.evidence.doubt().unwrap_or_default())
            }
            Status::Incomplete(why) => format!("incomplete: {why}"),
        };
        let step = checkpoint.step.map_or("-".into(), |step| step.to_string());
        let (files, size) =
            (checkpoint.files().count().to_string(), ByteSize(checkpoint.bytes()).to_string());
        [checkpoint.name.clone(), step, files, size, verdict]
    };
    if newest_first().next().is_some() {
        let heading = ["NAME", "STEP", "FILES", "SIZE", "STATE"].map(String::from);
        lines.extend(output::table([heading].into_iter().chain(newest_first().map(row)).collect()));
    }
    let best = survey.current().and_then(|current| current.best.as_ref());
    lines.extend(best.map(|best| format!("best: {best}")));
    lines.extend(survey.trouble().iter().map(|trouble| format!("trouble: {trouble}")));
    let fate = |path| if side_files.contains(path) { "a side file" } else { "left out" };
    lines.extend(
        left_out
            .iter()
            .take(MOST_NAMED)
            .map(|path| format!("in no checkpoint: {} ({})", path.as_str(), fate(path))),
    );
    lines.extend((!side_files.is_empty()).then(|| format!("side files: {}", side_files.len())));
    let withheld = state.withheld.paths();
    lines.extend(
        withheld.iter().map(|(path, reason)| format!("stays on this machine: {} ({reason})", path.as_str())),
    );

    let describe = |checkpoint: &Checkpoint| {
        json!({
            "name": checkpoint.name,
            "step": checkpoint.step,
            "complete": checkpoint.is_complete(),
            "current": checkpoint.status == Status::Current,
            "reason": if let Status::Incomplete(reason) = &checkpoint.status { Some(&**reason) } else { checkpoint.evidence.doubt() },
            "confirmed": checkpoint.is_complete() && checkpoint.evidence.confirms(),
            "evidence": checkpoint.is_complete().then(|| checkpoint.evidence.word()),
            "layout": checkpoint.layout.name(),
            "files": checkpoint.files().count(),
            "bytes": checkpoint.bytes(),
        })
    };
    let value = json!({
        "layout": survey.layout().map(Layout::name),
        "checkpoints": newest_first().map(describe).collect::<Vec<_>>(),
        "best": best,
        "trouble": survey.trouble(),
        "left_out": left_out,
        "side_files": side_files,
        "withheld": withheld,
    });
    output::print(settings, value, lines)
}
