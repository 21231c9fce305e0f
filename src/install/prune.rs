//! Retention in a worker's directory. It deletes only what we installed and nobody has changed since,
//! and never the checkpoint that the state file names or one that a server uses.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::folder::Folder;
use super::link;
use crate::config::Settings;
use crate::disk::ledger::{Held, HeldId, Ledger};
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, scan};
use crate::error::Result;
use crate::model::policy::{DEFAULT_GRACE, Policy};
use crate::model::series_id;
use crate::repo::Latest;

/// From the design: the checkpoints that a follower keeps when `keep` is not set.
const DEFAULT_KEEP: usize = 3;

pub struct DirectoryPruner {
    policy: Policy,
    grace: Duration,
    is_linked: bool,
    is_one_series: bool,
    unkept_since: BTreeMap<HeldId, Instant>,
}

/// Whether the bucket's pins, or the trainer, mark it as worth keeping.
fn is_valued(held: &Held, latest: &Latest) -> bool {
    !held.is_abandoned
        && (latest.pins.iter().any(|pin| held.is(pin)) || latest.best.as_ref() == Some(&held.name))
}

/// How long ago the checkpoint after it was installed.
fn replaced_for(ledger: &Ledger, held: &Held) -> Duration {
    let next = ledger.held.iter().skip_while(|other| other.id() != held.id()).nth(1);
    next.map_or(Duration::ZERO, |next| next.since.age())
}

impl DirectoryPruner {
    pub fn new(settings: &Settings) -> Self {
        let usual = if settings.all { usize::MAX } else { DEFAULT_KEEP };
        let policy = Policy { keep: settings.keep.or(Some(usual)), ..settings.retention() };
        Self {
            policy,
            grace: settings.grace.unwrap_or(DEFAULT_GRACE),
            is_linked: settings.link.is_some(),
            is_one_series: settings.is_one_series(),
            unkept_since: BTreeMap::new(),
        }
    }

    /// `in_use` names the checkpoints that a server has loaded, or is about to.
    pub async fn prune(&mut self, state: &Arc<StateDir>, latest: &Latest, in_use: &[String]) -> Result<()> {
        let ledger = state.ledger();
        let due = self.due(&ledger, |held| is_valued(held, latest) || in_use.contains(&held.name));
        if ledger.installing.is_empty() { delete_checkpoints(state, due).await } else { Ok(()) }
    }

    /// The checkpoint that is missed least when the disk is too small for all that the rules keep, and how much of its grace
    /// period is left. The newest of a series is never given up.
    pub fn least_needed<'a>(
        &self,
        ledger: &'a Ledger,
        latest: &Latest,
        in_use: &[String],
    ) -> Option<(&'a Held, Duration)> {
        let earlier =
            self.by_series(ledger).into_iter().flat_map(|newest_first| newest_first.into_iter().skip(1));
        let all = earlier.chain(ledger.held.iter().filter(|held| held.is_abandoned));
        let with_grace = |held| (held, self.grace.saturating_sub(replaced_for(ledger, held)));
        all.filter(|held| !in_use.contains(&held.name))
            .map(with_grace)
            .min_by_key(|(held, left)| (*left, is_valued(held, latest), !held.is_abandoned, held.step))
    }

    /// Each series' checkpoints, newest first, but for the abandoned ones.
    fn by_series<'a>(&self, ledger: &'a Ledger) -> Vec<Vec<&'a Held>> {
        let numbers = series_id::numbered(ledger.held.iter().map(Held::series));
        let mut series = BTreeMap::<_, Vec<&Held>>::new();
        for (held, number) in ledger.held.iter().zip(numbers).rev().filter(|(held, _)| !held.is_abandoned) {
            series.entry(number.filter(|_| !self.is_one_series)).or_default().push(held);
        }
        for newest_first in series.values_mut() {
            // Earlier ones that came late are still earlier.
            newest_first.sort_by_key(|held| {
                std::cmp::Reverse((ledger.held.last().map(Held::id) == Some(held.id()), held.step))
            });
        }
        series.into_values().collect()
    }

    fn due(&mut self, ledger: &Ledger, stays: impl Fn(&Held) -> bool) -> Vec<HeldId> {
        let keep = self.policy.keep.unwrap_or(DEFAULT_KEEP);
        let (earlier, mut due) = (std::mem::take(&mut self.unkept_since), Vec::new());
        let mut unkept = Vec::new();
        for newest_first in self.by_series(ledger) {
            for (newer, held) in newest_first.iter().enumerate().skip(keep) {
                if self.policy.reasons(newer, held.step.unwrap_or(0), held.since.age()).is_empty() {
                    unkept.push((*held, newest_first[newer - keep].since.age()));
                }
            }
        }
        // With no link, a reader would take an abandoned one for the newest.
        let abandoned_for = |held| if self.is_linked { replaced_for(ledger, held) } else { Duration::MAX };
        unkept.extend(
            ledger.held.iter().filter(|held| held.is_abandoned).map(|held| (held, abandoned_for(held))),
        );
        for (held, unkept_for) in unkept.into_iter().filter(|(held, _)| !stays(held)) {
            let since = earlier.get(&held.id()).copied().unwrap_or_else(Instant::now);
            self.unkept_since.insert(held.id(), since);
            if since.elapsed().max(unkept_for) >= self.grace {
                due.push(held.id());
            }
        }
        due
    }
}

pub async fn delete_checkpoints(state: &Arc<StateDir>, ids: Vec<HeldId>) -> Result<()> {
    if ids.is_empty() {
        return Ok(());
    }
    let (mut folder, ledger, doomed) = (Folder::of(state), state.ledger(), ids.clone());
    blocking(move || {
        let (doomed, staying): (Vec<_>, Vec<_>) =
            ledger.held.iter().partition(|held| doomed.contains(&held.id()));
        let shared: BTreeSet<_> = staying.iter().flat_map(|held| held.paths.keys()).collect();
        for held in doomed {
            let mut paths: Vec<_> =
                held.paths_and_folders().into_iter().rev().filter(|path| !shared.contains(path)).collect();
            paths.sort_by_key(|path| !held.paths.get(path).is_some_and(|known| known.state));
            for path in paths {
                let is_unchanged = |now: &Metadata| {
                    held.paths.get(&path).is_some_and(|known| scan::stamp(now).is_same_write(known.stamp))
                };
                if folder.inspect(&path)?.is_some_and(|now| now.is_dir() || is_unchanged(&now)) {
                    folder.remove(&path)?;
                } else if held.paths.get(&path).is_some_and(|known| known.state && !known.outside) {
                    // Left in place, a marker would say that the rest is still there.
                    folder.move_aside(&path)?;
                }
            }
            held.outer_folders().iter().rev().try_for_each(|outer| folder.remove_if_empty(outer))?;
            tracing::debug!("deleted {:?} from the directory", held.name);
        }
        folder.finish()
    })
    .await?;
    state.record(|ledger| ledger.held.retain(|held| !ids.contains(&held.id()))).await
}

/// Makes the directory continue from an earlier checkpoint that it holds, and deletes the one that it continued from. A
/// state file that names that one goes with it, until the next install brings another.
pub async fn go_back_to(state: &Arc<StateDir>, earlier: &Held, link: Option<PathBuf>) -> Result<()> {
    let Some(last) = state.ledger().held.last().cloned() else { return Ok(()) };
    let (owner, name, id, states) = (state.clone(), earlier.name.clone(), last.id(), last.paths);
    blocking(move || {
        let mut folder = Folder::of(&owner);
        let mut naming_it = states.iter().filter(|(_, known)| known.state && known.outside);
        naming_it.try_for_each(|(path, _)| folder.remove(path))?;
        folder.sync()?;
        link.map_or(Ok(()), |link| link::point(&link, &name, &owner.dir, &owner.scratch()?.0))
    })
    .await?;
    let recorded = state.record(|ledger| {
        ledger.held.last_mut().into_iter().for_each(|last| last.is_abandoned = true);
        ledger.continue_from(Held { is_abandoned: false, ..earlier.clone() });
    });
    recorded.await?;
    delete_checkpoints(state, vec![id]).await
}
