//! Retention in a worker's directory. It deletes only what we installed and nobody has changed since,
//! and never the checkpoint that the state file names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::folder::Folder;
use crate::config::Settings;
use crate::disk::ledger::{Held, Ledger};
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, scan};
use crate::error::Result;
use crate::model::id::CommitId;
use crate::model::policy::{DEFAULT_GRACE, Policy};
use crate::model::series_id;
use crate::repo::Latest;

/// From the design: the checkpoints that a follower keeps when `keep` is not set.
const DEFAULT_KEEP: usize = 3;

pub struct DirectoryPruner {
    policy: Policy,
    grace: Duration,
    is_linked: bool,
    unkept_since: BTreeMap<CommitId, Instant>,
}

impl DirectoryPruner {
    pub fn new(settings: &Settings) -> Self {
        let usual = if settings.all { usize::MAX } else { DEFAULT_KEEP };
        let policy = Policy { keep: settings.keep.or(Some(usual)), ..settings.retention() };
        Self {
            policy,
            grace: settings.grace.unwrap_or(DEFAULT_GRACE),
            is_linked: settings.link.is_some(),
            unkept_since: BTreeMap::new(),
        }
    }

    /// `in_use` is a commit that a hook is working on.
    pub async fn prune(
        &mut self,
        state: &Arc<StateDir>,
        latest: &Latest,
        in_use: Option<CommitId>,
    ) -> Result<()> {
        let (ledger, best) = (state.ledger(), latest.best.as_ref());
        let best = ledger.held.iter().filter(|held| best == Some(&held.name)).map(|held| held.commit.clone());
        let pins: Vec<_> = latest.pins.iter().cloned().chain(in_use).chain(best).collect();
        let due = self.due(&ledger, &pins);
        if due.is_empty() || !ledger.installing.is_empty() {
            return Ok(());
        }
        let (mut folder, doomed) = (Folder::of(state), due.clone());
        blocking(move || {
            let (doomed, staying): (Vec<_>, Vec<_>) =
                ledger.held.iter().partition(|held| doomed.contains(&held.commit));
            let shared: BTreeSet<_> = staying.iter().flat_map(|held| held.paths.keys()).collect();
            for held in doomed {
                let mut paths: Vec<_> = held
                    .paths_and_folders()
                    .into_iter()
                    .rev()
                    .filter(|path| !shared.contains(path))
                    .collect();
                paths.sort_by_key(|path| !held.paths.get(path).is_some_and(|known| known.state));
                for path in paths {
                    let is_unchanged = |now: &Metadata| {
                        held.paths.get(&path).is_some_and(|known| scan::stamp(now).is_same_write(known.stamp))
                    };
                    if folder.inspect(&path)?.is_some_and(|now| now.is_dir() || is_unchanged(&now)) {
                        folder.remove(&path)?;
                    }
                }
                tracing::debug!("deleted {:?} from the directory", held.name);
            }
            folder.sync()
        })
        .await?;
        state.record(|ledger| ledger.held.retain(|held| !due.contains(&held.commit))).await
    }

    fn due(&mut self, ledger: &Ledger, pins: &[CommitId]) -> Vec<CommitId> {
        let numbers = series_id::numbered(ledger.held.iter().map(Held::series));
        let mut series = BTreeMap::<_, Vec<&Held>>::new();
        for (held, number) in ledger.held.iter().zip(numbers).rev() {
            // Under a link, a commit may be named for its id.
            series.entry(number.filter(|_| !self.is_linked)).or_default().push(held);
        }
        for newest_first in series.values_mut() {
            // Earlier ones that came late are still earlier.
            newest_first
                .sort_by_key(|held| std::cmp::Reverse((ledger.continues_from(&held.commit), held.step)));
        }
        let keep = self.policy.keep.unwrap_or(DEFAULT_KEEP);
        let (earlier, mut due) = (std::mem::take(&mut self.unkept_since), Vec::new());
        let all = series
            .values()
            .flat_map(|newest_first| (keep..newest_first.len()).map(move |newer| (newest_first, newer)));
        for (newest_first, newer) in all {
            let held = newest_first[newer];
            if pins.iter().any(|pin| held.is(pin))
                || !self.policy.reasons(newer, held.step.unwrap_or(0), held.since.age()).is_empty()
            {
                continue;
            }
            let since = earlier.get(&held.commit).copied().unwrap_or_else(Instant::now);
            self.unkept_since.insert(held.commit.clone(), since);
            if since.elapsed().max(newest_first[newer - keep].since.age()) >= self.grace {
                due.push(held.commit.clone());
            }
        }
        due
    }
}
