//! Intel Coach and AWS DeepRacer. An evaluator's object in the prefix has the last word on `best` and `last`; it never
//! moves the newest commit.

use serde_json::Value;

use crate::config::places::{self, Field};
use crate::config::{Settings, StateFormat};
use crate::error::{Kind, Result};
use crate::layout::Layout;
use crate::model::commit::Commit;
use crate::model::document::damaged;
use crate::model::head::Head;
use crate::model::path::RelPath;
use crate::model::{limits, text};
use crate::transfer::Transfer;

/// From DeepRacer's `s3_metrics.py`: its first rollout worker writes this object.
const DEEPRACER_BEST: &str = "deepracer_checkpoints.json:best_checkpoint.name";
const DEEPRACER_LAST: &str = "deepracer_checkpoints.json:last_checkpoint.name";

/// The checkpoint that the evaluator now calls `best` or `last`, in a run of this layout.
pub async fn name_for(
    transfer: &Transfer,
    settings: &Settings,
    word: &str,
    layout: &str,
) -> Result<Option<String>> {
    let (given, usual) = match word {
        "best" => (&settings.best_from, DEEPRACER_BEST),
        "last" => (&settings.last_from, DEEPRACER_LAST),
        _ => return Ok(None),
    };
    let usual = || places::field(usual).ok().filter(|_| layout == Layout::Coach.name());
    let Some(Field { key, path }) = given.clone().or_else(usual) else { return Ok(None) };
    let Some(bytes) = transfer.read(key.as_str(), limits::STATE_FILE_BYTES).await? else {
        return Ok(None);
    };
    let refuse = |fault: String| {
        damaged(&transfer.url.place(key.as_str()), &fault)
            .remedy("have its writer put it again, or delete it")
    };
    let written = text::decode(&bytes).ok_or_else(|| refuse("it is not text".into()))?;
    // Python writes these for a metric that is no number.
    let written = ["-Infinity", "Infinity", "NaN"].iter().fold(written, |text, word| {
        text.replace(&format!(": {word}"), ": null").replace(&format!(":{word}"), ":null")
    });
    let object: Value = serde_json::from_str(&written).map_err(|cause| refuse(cause.to_string()))?;
    let name = path.iter().fold(&object, |value, field| &value[field]).as_str();
    Ok(name
        .map(|name| name.trim().trim_end_matches('/'))
        .filter(|name| RelPath::new(*name).is_ok())
        .map(String::from))
}

/// The evaluator's best for the newest commit. While its object is damaged, what it last said holds.
pub async fn best(transfer: &Transfer, settings: &Settings, head: &Head) -> Result<Option<String>> {
    let has_evaluator =
        |newest: &&Commit| settings.best_from.is_some() || newest.layout == Layout::Coach.name();
    let Some(newest) = head.newest.as_ref().filter(has_evaluator) else { return Ok(head.best.clone()) };
    match name_for(transfer, settings, "best", &newest.layout).await {
        Err(error) if error.kind == Kind::Damaged => {
            tracing::warn!("the best checkpoint may not be the one that is kept: {error}");
            Ok(head.best.clone())
        }
        best => best,
    }
}

/// The runs that have only TensorFlow's state file are older than `.ready`, and Coach waits for one.
pub fn implies_ready(settings: &Settings, layout: &str) -> bool {
    settings.state_file == Some(StateFormat::Coach) && layout == Layout::Tensorflow.name()
}
