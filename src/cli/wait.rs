//! `wait`. It only reads, so it can stand beside a running publisher or follower.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use super::fleet::LoadWait;
use super::once::limited;
use super::{args, output};
use crate::config::Settings;
use crate::daemon::control;
use crate::disk::ledger::Held;
use crate::disk::state_dir::StateDir;
use crate::error::{Error, Kind, Result, Tolerate};
use crate::layout::Tree;
use crate::model::keys;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::text::nearest;
use crate::repo::{Finder, Look, Repo};
use crate::transfer::Budget;
use crate::{publish, session};

/// A look at a directory costs no request, so it can come sooner than `--poll`.
const LOCAL_POLL: Duration = Duration::from_millis(100);
/// `--timeout 0s` asks for one look, which needs time to be answered.
const FIRST_LOOK_PATIENCE: Duration = Duration::from_secs(2);

enum Awaited {
    Checkpoint,
    Ready,
    Finished,
    File(RelPath),
    Loaded(Box<LoadWait>),
}

const CHOICES: [&str; 6] = ["checkpoint", "ready", "finished", "file:PATH", "loaded", "loaded:CHECKPOINT"];

fn parse(text: &str, count: Option<u32>) -> Result<Awaited> {
    let refuse = |fault: String| Error::new(Kind::Usage, format!("bad value for --for: {fault}"));
    match (text, text.strip_prefix("file:")) {
        ("loaded", _) => Ok(Awaited::Loaded(Box::new(LoadWait::new(None, count)))),
        _ if let Some(name) = text.strip_prefix("loaded:") => match name {
            "" => Err(refuse("a checkpoint's name or a commit id must follow `loaded:`".into())),
            name => Ok(Awaited::Loaded(Box::new(LoadWait::new(Some(name), count)))),
        },
        _ if count.is_some() => {
            Err(Error::new(Kind::Usage, "--count counts followers").remedy("add --for loaded"))
        }
        (_, Some(path)) => RelPath::new(path.trim_start_matches("./")).map(Awaited::File).map_err(refuse),
        ("checkpoint", _) => Ok(Awaited::Checkpoint),
        ("ready", _) => Ok(Awaited::Ready),
        ("finished", _) => Ok(Awaited::Finished),
        _ => {
            let guess = nearest(text, CHOICES).unwrap_or_default();
            Err(refuse(format!("did you mean `{guess}`? The choices are {}", CHOICES.join(", "))))
        }
    }
}

pub async fn wait(place: &OsStr, text: &str, count: Option<u32>, settings: &Settings) -> Result<u8> {
    let mut awaited = parse(text, count)?;
    let repo = match place.to_str().filter(|place| place.contains("://")) {
        Some(url) => Some(session::open(&args::parse_url(url)?, settings, Budget::new(settings)).await?),
        None => None,
    };
    let (mut finder, started) = (repo.as_ref().map(Finder::for_reader), tokio::time::Instant::now());
    let polls = async {
        loop {
            let (seen, pause) = match repo.as_ref().zip(finder.as_mut()) {
                Some((repo, finder)) => {
                    (in_prefix(repo, finder, &mut awaited).await.tolerate(Kind::Unreachable)?, settings.poll)
                }
                None => (
                    in_directory(Path::new(place), settings, &awaited).await.tolerate(Kind::Changed)?,
                    settings.poll.min(LOCAL_POLL),
                ),
            };
            let left = settings.timeout.map_or(pause, |timeout| timeout.saturating_sub(started.elapsed()));
            match seen {
                Some(true) => return Ok(()),
                Some(false) if left.is_zero() => {
                    return Err(Error::new(Kind::TimedOut, "time ran out").remedy("raise --timeout"));
                }
                _ => sleep(pause.min(left).max(Duration::from_millis(1))).await,
            }
        }
    };
    let patient = Settings {
        timeout: settings.timeout.map(|timeout| timeout.max(FIRST_LOOK_PATIENCE)),
        ..settings.clone()
    };
    let waited = limited(&patient, repo.as_ref().map(|repo| &*repo.transfer.meter), polls).await;
    let (progress, value) = match awaited {
        Awaited::Loaded(wait) => (wait.progress, json!({ "found": text, "followers": wait.loaded })),
        _ => (None, json!({ "found": text })),
    };
    waited.map_err(|error| {
        match progress.filter(|_| error.kind == Kind::TimedOut) {
            Some(progress) => Error::new(error.kind, format!("{}, and {progress}", error.message())),
            None => error,
        }
        .context(format!("waiting for {text:?} at {place:?}"))
    })?;
    output::print(settings, value, None)
}

async fn in_prefix(repo: &Repo, finder: &mut Finder, awaited: &mut Awaited) -> Result<bool> {
    if let Awaited::Loaded(wait) = awaited {
        return wait.is_over(repo).await;
    }
    if let Awaited::File(path) = awaited {
        // A reply to HEAD cannot tell a missing key from a missing bucket.
        return Ok(repo.transfer.list(path.as_str()).await?.iter().any(|listed| listed.key == path.as_str()));
    }
    let Look::Seen(latest) = finder.look().await? else { return Ok(false) };
    // Head runs ahead of the markers, and whoever waits for one may go on to read it.
    Ok(match awaited {
        Awaited::Ready => latest.ready && repo.transfer.stat(keys::READY).await?.is_some(),
        Awaited::Finished => latest.finished && repo.transfer.stat(keys::FINISHED).await?.is_some(),
        _ => latest.source.is_some(),
    })
}

async fn in_directory(dir: &Path, settings: &Settings, awaited: &Awaited) -> Result<bool> {
    let state = Arc::new(StateDir::read_only(dir, settings, None)?);
    Ok(match awaited {
        Awaited::Loaded(_) => {
            return Err(Error::new(Kind::Usage, "followers report what they have loaded to their prefix")
                .remedy("give its URL in place of the directory"));
        }
        Awaited::File(path) => path.under(dir).exists(),
        Awaited::Finished => state.marker(keys::FINISHED).exists(),
        Awaited::Ready => {
            control::is_ready(&state.path).await.unwrap_or_else(|| state.marker(keys::READY).exists())
        }
        Awaited::Checkpoint => {
            let (ledger, (tree, survey)) = (state.ledger(), publish::explain(&state, settings).await?);
            // What `include`, `exclude` or `link` has shaped is no checkpoint to a layout.
            let is_untouched =
                |node: &Node| tree.file(node.path.as_str()).is_some_and(|now| now.stamp == node.stamp);
            let is_installed = ledger
                .held
                .last()
                .map(Held::files)
                .is_some_and(|files| !files.is_empty() && files.iter().all(is_untouched));
            let is_installing = !StateDir::read_only(dir, settings, None)?.ledger().installing.is_empty();
            !is_installing && (is_installed || survey.current().is_some())
        }
    })
}
