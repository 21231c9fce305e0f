//! Which checkpoint a name stands for. An evaluator's object in the prefix, where there is one, has the
//! last word on `best` and `last`; it never moves the newest commit.

use serde_json::Value;
use tokio::time::sleep;

use super::{Finder, Latest, Look, Repo, Source, View};
use crate::config::places::{self, Field};
use crate::error::{Error, Kind, Result};
use crate::layout::Layout;
use crate::model::commit::Commit;
use crate::model::document::damaged;
use crate::model::head::Head;
use crate::model::path::RelPath;
use crate::model::{limits, text};

/// From DeepRacer's `s3_metrics.py`: its first rollout worker writes this object.
const DEEPRACER_BEST: &str = "deepracer_checkpoints.json:best_checkpoint.name";
const DEEPRACER_LAST: &str = "deepracer_checkpoints.json:last_checkpoint.name";

impl Repo {
    /// The checkpoint that the evaluator now calls `best` or `last`, in a run of this layout.
    async fn evaluated(&self, word: &str, layout: &str) -> Result<Option<String>> {
        let (given, usual) = match word {
            "best" => (&self.settings.best_from, DEEPRACER_BEST),
            "last" => (&self.settings.last_from, DEEPRACER_LAST),
            _ => return Ok(None),
        };
        let usual = || places::field(usual).ok().filter(|_| layout == Layout::Coach.name());
        let Some(Field { key, path }) = given.clone().or_else(usual) else { return Ok(None) };
        let Some(bytes) = self.transfer.read(key.as_str(), limits::STATE_FILE_BYTES).await? else {
            return Ok(None);
        };
        let refuse = |fault: String| {
            damaged(&self.url().place(key.as_str()), &fault)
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
    pub(super) async fn evaluators_best(&self, head: &Head) -> Result<Option<String>> {
        let has_evaluator =
            |newest: &&Commit| self.settings.best_from.is_some() || newest.layout == Layout::Coach.name();
        let Some(newest) = head.newest.as_ref().filter(has_evaluator) else { return Ok(head.best.clone()) };
        match self.evaluated("best", &newest.layout).await {
            Err(error) if error.kind == Kind::Damaged => {
                tracing::warn!("the best checkpoint may not be the one that is kept: {error}");
                Ok(head.best.clone())
            }
            best => best,
        }
    }

    /// Head and its commits, with the evaluator's best as of now.
    pub async fn view_with_best(&self) -> Result<Option<View>> {
        let Some(mut view) = self.view().await? else { return Ok(None) };
        view.head.best = self.evaluators_best(&view.head).await?;
        Ok(Some(view))
    }

    /// What a reader should install for a name, or with none for the newest. It waits for another program's `.lock`.
    pub async fn choose(&self, name: Option<&str>) -> Result<Latest> {
        let (mut finder, mut is_announced) = (Finder::new(self), false);
        let latest = loop {
            match finder.look().await? {
                Look::Seen(latest) => break latest,
                Look::Busy(why) if !std::mem::replace(&mut is_announced, true) => {
                    tracing::info!("waiting for {}: {why}", self.url())
                }
                Look::Busy(_) => sleep(self.settings.poll).await,
            }
        };
        let Some(word) = name else {
            return if latest.source.is_some() { Ok(latest) } else { Err(self.no_checkpoint()) };
        };
        let evaluated = match &latest.source {
            Some(newest) => match self.evaluated(word, newest.layout()).await {
                Err(error) if error.kind == Kind::Damaged && word == "last" => {
                    tracing::warn!("taking the newest: {error}");
                    None
                }
                evaluated => evaluated?,
            },
            None => None,
        };
        let name = evaluated.as_deref().or(latest.best.as_deref().filter(|_| word == "best")).unwrap_or(word);
        let is_newest = |source: &Source| ["last", source.name(), source.id().as_str()].contains(&name);
        if latest.source.as_ref().is_some_and(is_newest) {
            return Ok(latest);
        }
        let view = self.view().await?.unwrap_or_default();
        let source = match view.resolve_any(name) {
            _ if name == "last" || latest.source.is_none() && view.commits.is_empty() => {
                return Err(self.no_checkpoint());
            }
            Ok(commit) => Source::within(&view.head, commit),
            Err(_) if name == "best" => {
                let message = format!("the trainer at {} names no checkpoint as its best", self.url());
                return Err(Error::new(Kind::NoCheckpoint, message)
                    .remedy("have it track a metric, or choose a name from `ckpt-sync ls`"));
            }
            Err(absent) => match self.source_named(&view, name).await? {
                Some(source) => source,
                None if word == "last" => {
                    tracing::warn!("{name:?}, the last to be evaluated, is gone; taking the newest");
                    return Ok(latest);
                }
                None if word == "best" => return Err(absent.context("the best checkpoint is gone")),
                None => return Err(absent),
            },
        };
        if matches!(&source, Source::Commit(commit) if commit.abandoned.is_some()) {
            tracing::warn!("{name:?} belongs to work that a rollback or a reset has abandoned");
        }
        Ok(Latest { source: Some(source), finished: false, ..latest })
    }

    /// Every numbered checkpoint of the run but `newest`, in its latest version, newest first.
    pub async fn population(&self, newest: &Source) -> Result<Vec<Source>> {
        let view = self.view().await?.unwrap_or_default();
        let mut sources: Vec<Source> = view.resumable().into_iter().map(Source::from).collect();
        match newest {
            Source::Foreign(newest) => sources.extend(newest.others()),
            _ if view.head.rewinds == 0 => sources.extend(self.found_sources(&view).await?),
            _ => {}
        }
        let mut names = std::collections::BTreeSet::from([newest.name().to_owned()]);
        let is_earlier = |source: &Source| source.step().is_some() && source.step() <= newest.step();
        sources.retain(|source| is_earlier(source) && names.insert(source.name().into()));
        sources.sort_by_key(|source| std::cmp::Reverse(source.step()));
        Ok(sources)
    }
}
