//! What a generated trainer really saved, and the promises that are judged against that.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use tokio::time::Instant;

use super::run_state::{self, RunState};
use super::script::{Naming, POINTER, Routine};
use crate::model::commit::Commit;
use crate::model::evidence::Evidence;
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::manifest::{Location, Manifest};
use crate::model::{document, keys};
use crate::simulation::checker::{Verdict, ensure};
use crate::simulation::trainer::{Files, read_files};
use crate::simulation::world::World;

pub const EVENTS: &[&str] = &[
    "death in a save",
    "death between saves",
    "resume on a new node",
    "resume on the same disk",
    "confirmed by signal",
    "confirmed by precedent",
    "confirmed by succession",
    "confirmed by clean end",
    "resume from a confirmed save",
];

/// No trainer gets further than this.
const LAST_NUMBER: u64 = 20;

pub struct Version {
    pub number: u64,
    files: Files,
    /// When its last byte was written.
    pub saved: Option<Instant>,
    is_confirmed: bool,
}

impl Version {
    fn is_in(&self, files: &Files) -> bool {
        self.files.iter().all(|(path, bytes)| files.get(path) == Some(bytes))
    }
}

pub struct Truth {
    pub routine: Routine,
    pub versions: Vec<Version>,
    judged: BTreeSet<CommitId>,
    /// The run ended with 0 in the middle of a save, and none before it showed what a whole one has.
    pub was_misled: bool,
    /// Only for a trainer with files beside its checkpoints.
    pub run_state: Option<RunState>,
}

pub fn head(world: &World) -> Head {
    world.store.peek(keys::HEAD).map(|bytes| document::decode(&bytes, "head").unwrap()).unwrap_or_default()
}

pub fn files_of(world: &World, commit: &Commit) -> Files {
    let manifest: Manifest =
        document::decode(&world.store.peek(&keys::manifest(&commit.id)).unwrap(), "a manifest").unwrap();
    let file = |(entry, stored): (&crate::model::manifest::Entry, &crate::model::manifest::Stored)| {
        let bytes = match (&stored.at, stored.key(&entry.path)) {
            (Location::Inline(bytes), _) => bytes.clone(),
            (_, key) => key.and_then(|key| world.store.peek(&key)).unwrap_or_default().to_vec(),
        };
        (entry.path.as_str().to_owned(), bytes)
    };
    manifest.data_files().map(file).collect()
}

fn shown(files: &Files) -> Vec<(&String, usize)> {
    files.iter().map(|(path, bytes)| (path, bytes.len())).collect()
}

impl Truth {
    pub fn new(routine: Routine, run_state: Option<RunState>) -> Self {
        Self { routine, versions: Vec::new(), judged: BTreeSet::new(), was_misled: false, run_state }
    }

    pub fn begin(&mut self, number: u64) -> usize {
        let files = self.routine.content(number, self.versions.len());
        self.versions.push(Version { number, files, saved: None, is_confirmed: false });
        self.versions.len() - 1
    }

    /// The latest version that is all there.
    pub fn whole_in(&self, files: &Files, number: Option<u64>) -> Option<usize> {
        self.versions
            .iter()
            .rposition(|version| number.is_none_or(|number| number == version.number) && version.is_in(files))
    }

    fn newest_confirmed(&self) -> Option<usize> {
        self.versions.iter().rposition(|version| version.is_confirmed)
    }

    /// Each confirmed commit that has a part of a save has all of it, and of its latest save.
    pub fn check_commits(&mut self, world: &World) -> Verdict {
        let head = head(world);
        let commits = || head.catalog.commits.iter();
        ensure(commits().all(|commit| commit.is_kept() || !head.is_newest(&commit.id)), || {
            "the newest commit has been dropped".into()
        })?;
        for commit in commits().filter(|commit| commit.is_kept() && commit.evidence.confirms()) {
            if self.was_misled || !self.judged.insert(commit.id.clone()) {
                continue;
            }
            let files = files_of(world, commit);
            let is_in = |name: &String| {
                files.keys().any(|path| path == name || path.starts_with(&format!("{name}/")))
            };
            let has_part = |number: &u64| self.routine.names(*number).iter().any(is_in);
            let Some(number) = (1..LAST_NUMBER).rfind(has_part) else { continue };
            // An earlier save that goes up late no longer has the files that each save writes over.
            if self.routine.naming == Naming::FirstFile
                && files.keys().filter(|path| !run_state::is_run_file(path)).count() <= 2
                && !head.is_newest(&commit.id)
                && commits().any(|later| later.step > commit.step)
            {
                continue;
            }
            let whole = self.whole_in(&files, (self.routine.naming != Naming::Fixed).then_some(number));
            // After one save, a note that opens the second looks like the last word of the run.
            let saves = self.versions.iter().filter(|version| version.saved.is_some());
            let has_first_weights = |first: &Version| {
                first
                    .files
                    .iter()
                    .all(|(path, bytes)| path.ends_with(".json") || files.get(path) == Some(bytes))
            };
            let is_first = self.newest_confirmed().is_none()
                || matches!(Vec::from_iter(saves)[..], [first] if has_first_weights(first));
            if whole.is_none() && commit.evidence == Evidence::CleanEnd && is_first {
                world.count("half a first save, or the opening note of a second, confirmed by exit code 0");
                self.was_misled = true;
                continue;
            }
            let fault = || {
                format!("{:?} is {}, and is no whole save: {:?}", commit.name, commit.evidence, shown(&files))
            };
            let version = &mut self.versions[whole.ok_or_else(fault)?];
            if !std::mem::replace(&mut version.is_confirmed, true) {
                count_commit(
                    world,
                    &commit.evidence,
                    version.saved.map_or(Duration::ZERO, |saved| saved.elapsed()),
                );
            }
        }
        Ok(())
    }

    /// What the trainer loads: the save that its pointer names, or else the highest that has anything on the disk.
    /// `None` if that is no whole save, and so the trainer crashes.
    pub fn check_resume(&self, world: &World, dir: &Path, is_new_node: bool) -> Verdict<Option<u64>> {
        let (files, routine) = (read_files(dir), &self.routine);
        let pointer = fs::read_link(dir.join(POINTER)).map(|target| target.display().to_string());
        let pointer = pointer.or_else(|_| fs::read_to_string(dir.join(POINTER))).ok();
        let is_there = |number: &u64| routine.names(*number).iter().any(|name| dir.join(name).exists());
        let present: Vec<_> = (1..LAST_NUMBER).filter(is_there).collect();
        let pointed =
            (1..LAST_NUMBER).find(|number| pointer.is_some() && routine.pointed(*number) == pointer);
        let confirmed = self.newest_confirmed();
        let Some(number) = pointed.filter(|_| !present.is_empty()).or(present.last().copied()) else {
            world.count("start from nothing");
            return ensure(confirmed.is_none(), || format!("version {confirmed:?} is lost"))
                .map(|()| Some(0));
        };
        let is_fixed = routine.naming == Naming::Fixed;
        let Some(index) = self.whole_in(&files, (!is_fixed).then_some(number)) else {
            let is_admitted = head(world).newest.is_none_or(|newest| {
                !newest.evidence.confirms()
                    || newest.name.starts_with("exports")
                    || newest.name.starts_with("full")
            });
            world.count("resume from half a save that is unconfirmed, with none confirmed");
            return ensure(confirmed.is_none() && is_admitted, || {
                format!("it resumes from a torn or mixed save: {:?}, pointer {pointer:?}", shown(&files))
            })
            .map(|()| None);
        };
        ensure(Some(index) >= confirmed, || {
            format!("it resumes from version {index}, and {confirmed:?} is confirmed")
        })?;
        let is_doubtful = present.iter().rev().skip(1).all(|earlier| *earlier <= routine.doubtful_saves());
        if is_new_node && !is_fixed && present.len() > 1 {
            world.count("restore of all of the first saves, whose number is not yet known to be a step");
        }
        // A death may have kept the trainer from deleting a save, which it has then spared.
        let is_spared =
            present.iter().rev().skip(1).all(|earlier| routine.would_have_deleted(*earlier, number));
        ensure(!is_new_node || is_fixed || is_spared || is_doubtful, || {
            format!("the restore has fetched the saves {present:?}")
        })?;
        let wants_pointer = routine.pointed(number).is_some()
            && self.versions[index].saved.is_some()
            && self.versions[index].is_confirmed;
        ensure(!wants_pointer || pointed.is_some(), || {
            format!("the pointer is {pointer:?}, beside {:?}", shown(&files))
        })?;
        world.count(if self.versions[index].is_confirmed {
            "resume from a confirmed save"
        } else {
            "resume from a whole save that is not yet confirmed"
        });
        Ok(Some(self.versions[index].number))
    }

    /// For a directory from which the trainer resumes with the save of that number.
    pub fn check_run_state(&mut self, world: &World, dir: &Path, number: Option<u64>) -> Verdict {
        let files = read_files(dir);
        let version = self.whole_in(&files, number.filter(|_| self.routine.naming != Naming::Fixed));
        let is_begun =
            |later: &Version| later.files.iter().any(|(path, bytes)| files.get(path) == Some(bytes));
        let has_half_a_save =
            version.is_some_and(|version| self.versions[version + 1..].iter().any(is_begun));
        if self.run_state.is_some() && has_half_a_save && self.newest_confirmed().is_none() {
            world.count("restore with half a later save, with none confirmed");
            self.was_misled = true;
            return Ok(());
        }
        let (Some(state), Some(version)) = (&mut self.run_state, version) else { return Ok(()) };
        state.check(world, &files, version)
    }

    pub fn note_death(&mut self, dir: &Path, is_clean_end: bool) {
        let confirmed = self.newest_confirmed();
        self.run_state.iter_mut().for_each(|state| state.note_death(dir, is_clean_end, confirmed));
    }

    /// The latest version that was done at least this long ago and is whole in the directory.
    pub fn last_saved_in(&self, files: &Files, age: Duration) -> Option<usize> {
        self.versions.iter().rposition(|version| {
            version.saved.is_some_and(|saved| saved.elapsed() >= age) && version.is_in(files)
        })
    }

    /// After a last upload. `first` is the first version of that life.
    pub fn count_last_save(&self, world: &World, first: usize) {
        let whole = |version: &Version| version.saved.is_some();
        let Some(last) = self.versions.iter().rposition(whole).filter(|last| *last >= first) else { return };
        world.count(
            match (
                self.versions[last].is_confirmed,
                self.versions[..last].iter().any(|version| version.is_confirmed),
            ) {
                (true, _) => "last whole save: confirmed",
                (false, false) => "last whole save: unconfirmed, and none before it is confirmed",
                (false, true) => "last whole save: unconfirmed or written over, after a confirmed one",
            },
        );
    }
}

fn count_commit(world: &World, evidence: &Evidence, delay: Duration) {
    world.count(match evidence {
        Evidence::Signal => "confirmed by signal",
        Evidence::Precedent => "confirmed by precedent",
        Evidence::Succession => "confirmed by succession",
        Evidence::CleanEnd => "confirmed by clean end",
        _ => "confirmed otherwise",
    });
    world.count(match (evidence, delay.as_secs()) {
        (Evidence::Succession, _) => "delay: until the next save",
        (_, 0..2) => "delay: under 2 s",
        (_, 2..5) => "delay: 2 to 5 s",
        _ => "delay: over 5 s",
    });
}
