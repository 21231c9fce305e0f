//! Keeps the run files of each save up to date from scan to scan. It holds those of the checkpoints on the disk, of the
//! ones being uploaded, and of the last commit, and lets go of all others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::completeness::Circumstances;
use super::departures;
use super::moments::{Moment, Recorded, SaveStanding, ScanFacts, own_folder};
use super::spared::Rotation;
use super::state_history::StateHistory;
use super::versions::{self, Taker, Version, Versions};
use crate::disk::blocking;
use crate::disk::state_dir::StateDir;
use crate::error::Result;
use crate::layout::run_files::{self, FileGroup, GroupKind};
use crate::layout::{Checkpoint, LastStop, LocalTree, Status, Survey, files};
use crate::model::account::NotSafe;
use crate::model::node::Node;
use crate::model::start::StartKind;
use crate::model::time;
use crate::publish::trainer::TrainerState;
use crate::side::CaptureRules;

/// What one scan has found of the run files.
#[derive(Clone, Default)]
pub struct Moments {
    pub all: Vec<Arc<Moment>>,
    /// The run files that no commit can have yet.
    pub not_safe: Vec<NotSafe>,
    /// An export has been written here of which other nodes may hold the rest.
    pub has_shards: bool,
    /// When to look again for one that only has to be left alone.
    pub unsettled: Option<Duration>,
}

impl Moments {
    pub fn of(&self, checkpoint: &Checkpoint) -> Option<Arc<Moment>> {
        self.all.iter().find(|moment| moment.is_of(checkpoint)).cloned()
    }
}

#[derive(Clone, Copy)]
pub struct RecorderInput<'a> {
    pub state: &'a Arc<StateDir>,
    pub tree: &'a LocalTree,
    pub survey: &'a Survey,
    pub now: &'a Circumstances,
    /// The checkpoints that are being uploaded, which the trainer may have deleted.
    pub pinned: &'a [&'a Checkpoint],
    pub spools: bool,
    /// We have been told to stop, and the trainer is not ours to wait for.
    pub is_hurried: bool,
}

#[derive(Default)]
pub struct Recorder {
    versions: BTreeMap<String, Versions>,
    history: StateHistory,
    moments: Vec<Arc<Moment>>,
    rotation: Rotation,
    /// As of the scan before.
    has_trainer_ended: bool,
}

/// The run files among the files and links that are in no checkpoint.
pub fn groups(
    survey: &Survey,
    loose: &[&Node],
    now: &Circumstances,
    state: &StateDir,
) -> BTreeMap<String, FileGroup> {
    let (ledger, settings) = (&now.ledger, &now.settings);
    let is_ours = |node: &&Node| {
        let is_received =
            !ledger.run_files.contains_key(&node.path) && state.side.is_received(&node.path, node.stamp);
        !is_received
            && !state.side.is_input(&node.path)
            && !settings.write_once.matches_within(node.path.as_str())
    };
    let nodes: Vec<_> = loose.iter().copied().filter(is_ours).collect();
    let names = survey.checkpoints().map(|found| found.name.as_str());
    let names = names.chain(ledger.held.iter().map(|held| held.name.as_str()));
    run_files::groups(&nodes, names, |path| ledger.run_files.contains_key(path))
}

/// One save that is to have a moment.
struct Subject<'a> {
    checkpoint: Option<&'a Checkpoint>,
    standing: SaveStanding,
    /// It takes only the notes of its own run's folder, since another series leads.
    is_beside: bool,
}

impl Recorder {
    pub async fn update(
        &mut self,
        groups: BTreeMap<String, FileGroup>,
        input: RecorderInput<'_>,
    ) -> Result<Moments> {
        let RecorderInput { state, tree, survey, now, .. } = input;
        let mut subjects = self.subjects(input);
        note_suspects(&groups, input);
        let mut facts = scan_facts(input);
        let had_trainer = !std::mem::replace(&mut self.has_trainer_ended, facts.has_trainer_ended);
        let departed = departures::find(&groups, input.state, tree, |path| {
            had_trainer && self.versions.contains_key(path.as_str())
        })
        .await;
        let is_new = |node: &Node| !now.ledger.was_at_barrier(node);
        let has_shards = groups.values().any(|group| !group.has_all_shards() && group.shards().any(is_new));
        let is_recent = |(moment, subject, _): &(Arc<Moment>, Subject, bool)| {
            !subject.standing.is_earlier
                && !subject.checkpoint.is_some_and(is_incomplete)
                && (!subject.standing.is_committed || moment.seen.elapsed() < now.settings.settle)
        };
        let taker = Taker {
            state,
            tree,
            rules: CaptureRules {
                settle: now.settings.settle,
                writer_may_be_killed: now.trainer.state.may_be_killed(),
                checks_formats: now.settings.check_formats,
            },
            copies_rewritten: input.spools,
            copy_limit: now.settings.spool_limit.unwrap_or(u64::MAX),
            is_needed: facts.is_awaited
                || groups.keys().any(|name| !self.versions.contains_key(name))
                || subjects.iter().any(is_recent),
            is_at_rest: facts.is_at_rest,
            is_vouched: facts.is_at_rest || now.rules.is_vouched && !now.trainer.state.may_be_killed(),
            has_shares: now.settings.has_shares(),
        };
        // The version before the present one may be the nearer to a save that this scan is the first to see.
        let before = self.versions.clone();
        versions::refresh(&mut self.versions, groups, taker).await;
        Box::pin(self.history.update(taker)).await;
        facts.unsettled = versions::until_settled(&self.versions, facts.settle);
        let spoiled =
            self.spoiled(subjects.iter().map(|(moment, ..)| moment.clone()).collect(), &before).await?;

        let folders: BTreeSet<_> =
            survey.series.iter().filter_map(|series| own_folder(&series.current()?.name)).collect();
        let mut by_folder = BTreeMap::<_, Vec<_>>::new();
        for (name, versions) in &self.versions {
            let is_note = versions.whole.as_ref().is_none_or(|whole| whole.group.kind == GroupKind::Note);
            let folder = own_folder(name).filter(|folder| is_note && folders.contains(folder));
            by_folder.entry(folder).or_default().push((name, versions));
        }
        let (mut found, spared) =
            (Moments { has_shards, ..Moments::default() }, self.rotation.spared(survey, &now.ledger));
        for (moment, subject, is_first_look) in &mut subjects {
            let name = moment.name.clone();
            let scopes = [own_folder(&name).map(Some), (!subject.is_beside).then_some(None)];
            let in_scope: Vec<_> =
                scopes.iter().flatten().filter_map(|scope| by_folder.get(scope)).flatten().collect();
            let is_spoiled = |version: &Arc<Version>| spoiled.contains(&(Arc::as_ptr(version) as usize));
            let holds_spoiled =
                |recorded: &Recorded| matches!(recorded, Recorded::Version(held, _) if is_spoiled(held));
            if moment.groups.values().any(holds_spoiled) {
                Arc::make_mut(moment).forget(holds_spoiled, subject.standing);
            }
            if subject.standing.is_earlier && subject.standing.is_committed && !moment.groups.is_empty() {
                Arc::make_mut(moment).groups.clear();
            }
            if subject.standing.is_earlier && (subject.standing.is_committed || !*is_first_look) {
                continue;
            }
            let spared = subject
                .checkpoint
                .map(|checkpoint| spared.get(&checkpoint.name).cloned().unwrap_or_default());
            if spared.is_some() && moment.spared != spared && (*is_first_look || !subject.standing.has_later)
            {
                Arc::make_mut(moment).spared = spared;
            }
            for (name, versions) in &in_scope {
                let earlier = before.get(*name).and_then(|was| was.whole.as_ref()).filter(|_| *is_first_look);
                let end_ns =
                    moment.end_if_undecided(name, &now.ledger).filter(|_| !subject.standing.is_earlier);
                let since_save = end_ns.map(|at_ns| self.history.since(name, at_ns)).unwrap_or_default();
                let offered = since_save.iter().chain(earlier.filter(|_| since_save.is_empty()));
                let offered = offered.chain(&versions.whole).filter(|version| !is_spoiled(version));
                Moment::offer(moment, name, offered, (subject.standing, &facts, &now.ledger));
            }
            if let Some(own) = moment.share_of(&departed, (*is_first_look, subject.standing), &facts) {
                let is_gone = |name: &String| {
                    !self.versions.contains_key(name)
                        && (own.contains_key(name.as_str()) || !departed.contains_key(name.as_str()))
                };
                if moment.departed != own || moment.groups.keys().any(is_gone) {
                    let moment = Arc::make_mut(moment);
                    moment.groups.retain(|name, _| !is_gone(name));
                    moment.departed = own;
                }
            }
            if !subject.standing.is_earlier && (!subject.standing.has_later || facts.has_trainer_ended) {
                let lacking = in_scope
                    .iter()
                    .filter_map(|(name, versions)| moment.lacks(name, versions, &facts, &now.ledger));
                found.not_safe.extend(lacking);
            }
        }
        let left = versions::last_change(&self.versions)
            .map(|seen| facts.settle.saturating_sub(seen.elapsed()).max(facts.unsettled));
        found.unsettled = left.filter(|left| !left.is_zero());
        self.moments = subjects.into_iter().map(|(moment, ..)| moment).collect();
        found.all.clone_from(&self.moments);
        Ok(found)
    }

    /// Why the checkpoint, which has been complete for `waited`, is to wait for a run file, and for how long at most.
    pub fn awaited(
        &self,
        checkpoint: &Checkpoint,
        now: &Circumstances,
        waited: Duration,
    ) -> Option<(String, Duration)> {
        if now.rules.is_final || now.rules.is_once || now.trainer.ended_at.is_some() {
            return None;
        }
        let moment = self.moments.iter().find(|moment| moment.is_of(checkpoint))?;
        moment.awaited(&self.versions, &now.ledger, waited, now.settings.settle)
    }

    /// Each save that needs a moment, with that moment and whether it is new.
    fn subjects<'a>(&mut self, input: RecorderInput<'a>) -> Vec<(Arc<Moment>, Subject<'a>, bool)> {
        let RecorderInput { survey, now, pinned, .. } = input;
        let mut known = BTreeMap::<_, Vec<_>>::new();
        self.moments
            .iter()
            .for_each(|moment| known.entry(moment.name.as_str()).or_default().push(moment.clone()));
        let latest = survey
            .series
            .iter()
            .filter_map(|series| series.checkpoints.last())
            .map(|last| last.written().end)
            .max();
        let is_committed = |moment: &Moment| now.ledger.held.iter().any(|held| moment.is_of_commit(held));
        let mut subjects = Vec::new();
        for (index, series) in survey.series.iter().enumerate() {
            let is_beside = index > 0 && series.checkpoints.last().map(|last| last.written().end) < latest;
            for (place, checkpoint) in series.checkpoints.iter().enumerate() {
                let namesakes = known.entry(checkpoint.name.as_str()).or_default();
                let moment = namesakes.extract_if(.., |moment| moment.is_of(checkpoint)).next();
                let later = &series.checkpoints[place + 1..];
                // The last one may prove whole only when the next begins, and its run files are gone by then.
                if moment.is_none() && is_incomplete(checkpoint) && !later.is_empty() {
                    continue;
                }
                let is_earlier = later.iter().any(|later| later.status == Status::Current);
                let is_first_look = moment.is_none();
                let moment =
                    moment.map(|known| known.extended(checkpoint, &now.ledger).map_or(known, Arc::new));
                let moment = moment.unwrap_or_else(|| Arc::new(Moment::of_save(checkpoint, &now.ledger)));
                let standing = SaveStanding {
                    has_later: !later.is_empty(),
                    is_earlier,
                    is_committed: is_committed(&moment),
                };
                subjects.push((
                    moment,
                    Subject { checkpoint: Some(checkpoint), standing, is_beside },
                    is_first_look,
                ));
            }
        }
        let base = now.ledger.held.last();
        let is_of_base = |moment: &Moment| base.is_some_and(|base| moment.is_of_commit(base));
        let has_later = survey.lead().is_some_and(|lead| !lead.checkpoints.is_empty());
        let is_earlier = survey.current().is_some();
        let subject = |is_committed| Subject {
            checkpoint: None,
            standing: SaveStanding { has_later, is_earlier, is_committed },
            is_beside: false,
        };
        for moment in known.into_values().flatten() {
            if is_of_base(&moment) || pinned.iter().any(|pinned| moment.is_of(pinned)) {
                let subject = subject(is_committed(&moment));
                subjects.push((moment, subject, false));
            }
        }
        if let Some(base) =
            base.filter(|_| !is_earlier && !subjects.iter().any(|(moment, ..)| is_of_base(moment)))
        {
            subjects.push((Arc::new(Moment::of_commit(base)), subject(true), true));
        }
        subjects
    }

    /// The addresses of the versions that the trainer has written over.
    async fn spoiled(
        &self,
        moments: Vec<Arc<Moment>>,
        before: &BTreeMap<String, Versions>,
    ) -> Result<BTreeSet<usize>> {
        let recorded =
            moments.iter().flat_map(|moment| &moment.groups).filter_map(|(name, recorded)| match recorded {
                Recorded::Version(version, _) => Some((name, version)),
                _ => None,
            });
        let known = before.iter().filter_map(|(name, versions)| Some((name, versions.whole.as_ref()?)));
        let is_present = |name: &String, version: &Arc<_>| {
            self.versions.get(name).is_some_and(|now| {
                now.later.is_none() && now.whole.as_ref().is_some_and(|whole| Arc::ptr_eq(whole, version))
            })
        };
        let at_risk: BTreeMap<_, _> = recorded
            .chain(known)
            .filter(|(name, version)| {
                !is_present(name, version)
                    && (version.was_sent() || version.files.values().any(|file| !file.is_private()))
            })
            .map(|(_, version)| (Arc::as_ptr(version) as usize, version.clone()))
            .collect();
        if at_risk.is_empty() {
            return Ok(BTreeSet::new());
        }
        blocking(move || {
            Ok(at_risk.into_iter().filter(|(_, version)| !version.is_intact()).map(|(at, _)| at).collect())
        })
        .await
    }
}

fn is_incomplete(checkpoint: &Checkpoint) -> bool {
    matches!(checkpoint.status, Status::Incomplete(_))
}

fn scan_facts(RecorderInput { now, is_hurried, .. }: RecorderInput) -> ScanFacts {
    let (rules, trainer) = (now.rules, now.trainer);
    let has_restored = matches!(rules.start, StartKind::BeforeTrainer | StartKind::FirstInBoot);
    let ended_ns = trainer.ended_at.filter(|_| time::stamps_are_ours());
    let ended_ns = ended_ns.map(|at| time::steady_ns().saturating_sub(at.elapsed().as_nanos() as i64));
    let has_trainer_ended =
        matches!(trainer.state, TrainerState::Ended(_)) || rules.is_final || rules.is_once;
    ScanFacts {
        settle: now.settings.settle,
        is_at_rest: rules.is_final || rules.is_once,
        is_pushed: rules.is_once,
        is_awaited: has_trainer_ended || rules.is_vouched || is_hurried,
        has_trainer_ended,
        unsettled: Duration::ZERO,
        trainer_span: (if has_restored { rules.since_ns } else { i64::MIN }, ended_ns.unwrap_or(i64::MAX)),
    }
}

/// Records the weights that a trainer may have died in, so that a later start does not upload them either.
fn note_suspects(
    groups: &BTreeMap<String, FileGroup>,
    input @ RecorderInput { state, now, .. }: RecorderInput,
) {
    let before_ns = match (now.trainer.state, now.rules.last_stop) {
        (trainer, _) if trainer.may_be_killed() && !trainer.is_yet_to_exit() => {
            scan_facts(input).trainer_span.1
        }
        (_, LastStop::Interrupted) => now.rules.since_ns,
        _ => return,
    };
    let exports = groups.values().filter(|group| group.kind == GroupKind::Export);
    for node in exports.flat_map(|group| files::weights(&group.nodes)) {
        if node.changed_ns < before_ns && !now.ledger.has_run_file(node) {
            state.side.suspect(&node.path, node.stamp);
        }
    }
}
