//! The promises, judged from the store's bytes and the directories alone, against what the trainers saved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::link::Health;
use super::trainer::{BEST, EXPORT, Files, LOG, MARKER, Style, export, read_files};
use super::world::{Facts, World};
use super::{deltas, tags};
use crate::error::{Error, Kind};
use crate::model::commit::{Commit, Standing};
use crate::model::head::{Head, Page};
use crate::model::id::CommitId;
use crate::model::manifest::{Location, Manifest};
use crate::model::{document, keys};

pub const STRANGER: &str = "someone-elses.txt";
type Homes = Vec<(String, Vec<u8>)>;
pub type Verdict<T = ()> = Result<T, String>;

#[derive(Default)]
pub struct Memo {
    pub head: Head,
    pub commits: Vec<Commit>,
    /// The process that last took the lease.
    holder: String,
    /// Each commit's version, and the keys that hold its bytes.
    pub known: BTreeMap<CommitId, (usize, Homes)>,
    /// The same keys of each pending commit that is only a part of a save.
    partial: BTreeMap<CommitId, Homes>,
    /// Each commit's files, for a delta to patch.
    pub files: BTreeMap<CommitId, Files>,
    /// Of the lease under which the latest delta was committed.
    pub delta_epoch: u64,
    /// The newest commit as each generation of a multi-node job began; where one node saves, that may be a delta.
    pub bases: BTreeMap<String, Option<Commit>>,
}

impl Memo {
    pub fn version_of(&self, commit: &Commit) -> Option<usize> {
        self.known.get(&commit.id).map(|(version, _)| *version)
    }
}

pub fn ensure(holds: bool, violation: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(violation()) }
}

/// The completed save that has exactly these files.
fn identify(facts: &Facts, files: &Files) -> Verdict<usize> {
    facts.saves.iter().position(|save| save.as_ref().is_some_and(|save| save.files == *files)).ok_or_else(
        || {
            let shown: Vec<_> = files
                .iter()
                .map(|(path, bytes)| {
                    (path, String::from_utf8_lossy(&bytes[..bytes.len().min(4)]), bytes.len())
                })
                .collect();
            format!("is no save that a trainer completed: {shown:?}")
        },
    )
}

/// The same for a commit's files, among which are some of no one save. Its export, if it has one, must be whole.
pub fn identify_data(facts: &Facts, files: &Files) -> Verdict<usize> {
    let mut files = files.clone();
    let is_whole = |bytes: Vec<u8>| (0..facts.saves.len()).any(|version| bytes == export(version));
    ensure(files.remove(EXPORT).is_none_or(is_whole), || "has half an export".into())?;
    files.retain(|path, _| ![BEST, LOG, STRANGER].contains(&path.as_str()));
    identify(facts, &files)
}

/// What a reader of the state file, or with none of all the files, would load.
pub fn load(facts: &Facts, style: Style, mut files: Files) -> Verdict<Option<usize>> {
    if matches!(style, Style::Folder | Style::Single) {
        let highest = named_by_markers(&files).into_iter().next_back();
        return highest.map(|(_, name)| identify(facts, &files_of(&files, &name))).transpose();
    }
    let name = match style.state_path().map(|path| files.get(path)) {
        Some(None) => return Ok(None),
        Some(Some(state)) => format!("{}.", style.named(state)),
        None => String::new(),
    };
    files.retain(|path, _| {
        path.starts_with(&name) && !path.starts_with('.') && path != STRANGER && !path.ends_with(".log")
    });
    // Notes alone are no checkpoint, and may be the user's or side files.
    if name.is_empty() && files.keys().all(|path| path.ends_with(".json")) {
        Ok(None)
    } else {
        identify(facts, &files).map(Some)
    }
}

fn number_of(path: &str) -> Option<(u64, String)> {
    let name = path.split('/').next()?;
    Some((name.trim_end_matches(".ckpt").rsplit(['-', '=']).next()?.parse().ok()?, name.into()))
}

/// The checkpoints that a reader with no state file takes for whole.
fn named_by_markers(files: &Files) -> BTreeSet<(u64, String)> {
    files
        .keys()
        .filter(|path| path.ends_with(MARKER) || path.ends_with(".ckpt"))
        .filter_map(|path| number_of(path))
        .collect()
}

fn files_of(files: &Files, name: &str) -> Files {
    files.clone().into_iter().filter(|(path, _)| path.split('/').next() == Some(name)).collect()
}

fn check_markers(facts: &Facts, style: Style, files: &Files) -> Verdict {
    let mut named = named_by_markers(files).into_iter().filter(|_| style == Style::Folder);
    named.try_for_each(|(_, name)| {
        identify(facts, &files_of(files, &name))
            .map(drop)
            .map_err(|fault| format!("{name} has its marker and {fault}"))
    })
}

fn check_export(facts: &Facts, style: Style, files: &Files, place: &str) -> Verdict {
    let is_due = files.contains_key(keys::FINISHED) && style != Style::Snapshot;
    ensure(!is_due || files.get(EXPORT) == facts.last.map(export).as_ref(), || {
        format!("{place} has .finished before the export")
    })
}

pub fn after_write(world: &World, sender: &str, key: &str, is_late: bool) {
    if [keys::PROBES, keys::FOLLOWER_REPORTS, keys::HOLDS].iter().any(|start| key.starts_with(start)) {
        return;
    }
    let verdict = {
        let mut facts = world.facts.lock();
        let call = facts.memo.head.live_team().and_then(|team| team.call.as_ref());
        let is_ordered = call.is_some_and(|call| {
            let is_its =
                key.starts_with(&format!("{}/", call.name)) || key.starts_with(&keys::blobs(&call.id));
            call.order.is_some() && is_its && sender.starts_with("rank")
        });
        let is_straggler = key != keys::HEAD
            && !key.starts_with(keys::REPORTS)
            && !key.starts_with(keys::RANKS)
            && (is_late || sender != facts.memo.holder && !is_ordered);
        facts.has_stragglers |= is_straggler;
        facts.is_disturbed |= is_straggler && !key.starts_with(keys::PRIVATE);
        let was = (key == keys::HEAD).then(|| facts.memo.head.clone());
        let head = if key == keys::HEAD { check_head(world, &mut facts, sender) } else { Ok(()) };
        head.and_then(|()| check_commits(world, &mut facts))
            .and_then(|()| deltas::check_bytes(world, &mut facts))
            .and_then(|()| was.as_ref().map_or(Ok(()), |was| deltas::check_chain(&mut facts, was)))
            .and_then(|()| was.as_ref().map_or(Ok(()), |was| tags::check_tags(&mut facts, was, sender)))
            .and_then(|()| {
                if facts.is_disturbed || key.starts_with(keys::PRIVATE) {
                    Ok(())
                } else {
                    check_plain(world, &facts)
                }
            })
    };
    world.require(verdict);
}

fn check_head(world: &World, facts: &mut Facts, sender: &str) -> Verdict {
    let read = |key: &str| world.store.peek(key).ok_or(format!("the store lacks {key}"));
    let head: Head = document::decode(&read(keys::HEAD)?, "head").map_err(|error| error.to_string())?;
    let (memo, mut commits, mut earlier) =
        (&mut facts.memo, head.catalog.commits.clone(), head.catalog.earlier.clone());
    if head.token == memo.head.token {
        return Ok(());
    }
    while let Some(link) = earlier {
        let page: Page = document::decode(&read(&link.name.document_key())?, "a page")
            .map_err(|error| error.to_string())?;
        commits.extend(page.commits);
        earlier = page.earlier;
    }
    let was = std::mem::replace(&mut memo.head, head.clone());
    if let Some(team) = &head.team {
        let delta = head.followed().filter(|followed| {
            team.savers == 1 && team.restore.as_ref().is_some_and(|restore| restore.id == followed.id)
        });
        memo.bases.entry(team.generation.clone()).or_insert(delta.or(head.newest.as_ref()).cloned());
    }
    if head.epoch != was.epoch {
        memo.holder = sender.into();
    }
    let is_rebuilt = |commit: &Commit| commit.standing == Standing::Pending && commit.first_id.is_some();
    let has_same_commits = memo.commits.iter().all(|old| commits.contains(old))
        && commits.iter().all(|new| memo.commits.contains(new) || is_rebuilt(new));
    let is_same_run = has_same_commits && (&head.newest, &head.deltas) == (&was.newest, &was.deltas);
    ensure(is_same_run || sender == memo.holder && head.epoch == was.epoch, || {
        format!("{sender} changed commits without the lease")
    })?;
    let order = |head: &Head| head.newest.as_ref().map(Commit::age_order);
    ensure(order(&head) >= order(&was) || head.rewinds > was.rewinds, || {
        "the newest commit went back".into()
    })?;
    let kept: BTreeSet<_> =
        commits.iter().filter(|commit| commit.is_kept()).map(|commit| &commit.id).collect();
    ensure(
        head.pins.iter().chain(head.newest.iter().map(|newest| &newest.id)).all(|id| kept.contains(id)),
        || "a pinned or newest commit is not kept".into(),
    )?;
    ensure(head.pins.len() >= was.pins.len(), || "a pin was lost".into())?;
    memo.commits = commits;
    let leader = |head: &Head| head.team.as_ref().map_or(0, |team| team.leader);
    *facts.tally.entry("lead moved").or_default() += u64::from(leader(&head) != leader(&was));
    *facts.tally.entry("commit").or_default() += head.sequence - was.sequence;
    Ok(())
}

fn check_commits(world: &World, facts: &mut Facts) -> Verdict {
    ensure(world.store.peek(STRANGER).is_some(), || "a key that we did not write was deleted".into())?;
    for index in 0..facts.memo.commits.len() {
        let commit = &facts.memo.commits[index];
        if !commit.is_kept() {
            continue;
        }
        let lacks =
            |key: &str| format!("the commit {} of {} lacks its bytes at {key}", commit.id, commit.name);
        if !facts.memo.known.contains_key(&commit.id) {
            let key = keys::manifest(&commit.id);
            let bytes = world.store.peek(&key).ok_or_else(|| lacks(&key))?;
            let manifest: Manifest = document::decode(&bytes, &key).map_err(|error| error.to_string())?;
            let (mut files, mut homes) = (Files::new(), vec![(key, bytes.to_vec())]);
            for (entry, stored) in manifest.data_files() {
                let bytes = match (&stored.at, stored.key(&entry.path)) {
                    (_, Some(key)) => homes
                        .push_mut((key.clone(), world.store.peek(&key).ok_or_else(|| lacks(&key))?.to_vec()))
                        .1
                        .clone(),
                    (Location::Inline(bytes), _) => bytes.clone(),
                    _ => Vec::new(),
                };
                files.insert(entry.path.as_str().into(), bytes);
            }
            let version = match identify_data(facts, &files) {
                Ok(version) => version,
                Err(_) if commit.standing == Standing::Pending => {
                    facts.memo.partial.insert(commit.id.clone(), homes);
                    continue;
                }
                Err(_)
                    if !commit.evidence.confirms()
                        && facts.memo.commits.iter().all(|other| !other.evidence.confirms()) =>
                {
                    facts.is_excused = true;
                    facts.tally.insert("half a first save, unconfirmed", 1);
                    return Ok(());
                }
                Err(fault) => return Err(format!("the commit {} {fault}", commit.id)),
            };
            facts.memo.files.insert(commit.id.clone(), files);
            facts.memo.known.insert(commit.id.clone(), (version, homes));
        }
        for (key, bytes) in &facts.memo.known[&commit.id].1 {
            ensure(world.store.peek(key).is_some_and(|now| now == *bytes), || lacks(key))?;
        }
    }
    let newest = facts.memo.head.newest.as_ref().and_then(|newest| facts.memo.version_of(newest));
    ensure(!facts.memo.head.finished || newest == facts.last, || {
        "head is finished before the last checkpoint".into()
    })
}

/// Through the eyes of a reader that knows only the lock, the state file and the markers.
pub fn check_plain(world: &World, facts: &Facts) -> Verdict {
    let mut files: Files = world
        .store
        .peek_all()
        .into_iter()
        .filter(|(key, _)| !key.starts_with(keys::PRIVATE))
        .map(|(key, bytes)| (key, bytes.to_vec()))
        .collect();
    let [is_locked, is_ready, is_finished] = keys::MARKERS.map(|marker| files.contains_key(marker));
    if is_locked && world.style == Style::Snapshot {
        return Ok(());
    }
    check_export(facts, world.style, &files, "the bucket")?;
    if !facts.is_disturbed {
        check_markers(facts, world.style, &files)?;
    }
    if matches!(world.style, Style::Folder | Style::Single) {
        // A whole checkpoint that was abandoned, or is not yet committed, may lie above the newest.
        let newest = facts.memo.head.newest_step();
        files.retain(|key, _| number_of(key).is_none_or(|(step, _)| Some(step) <= newest));
    }
    // A late copy can bring back a file of a version that has since been pruned, and no check knows of it.
    let without_extra = || {
        files.clone().into_iter().filter(|(key, _)| !(facts.is_disturbed && key.contains(".extra"))).collect()
    };
    let version = load(facts, world.style, files.clone())
        .or_else(|_| load(facts, world.style, without_extra()))
        .map_err(|fault| format!("what the bucket's plain keys give {fault}"))?;
    ensure(is_locked || !is_ready || version.is_some(), || {
        "the bucket is ready and unlocked, with no checkpoint".into()
    })?;
    ensure(!is_finished || version == facts.last, || {
        "the bucket has .finished before the last checkpoint".into()
    })
}

/// Runs after each rename or deletion by an install. An error stands for the death of the process.
pub fn after_disk_step(world: &World, dir: &Path) -> crate::error::Result<()> {
    let verdict = {
        let facts = world.facts.lock();
        let is_untouchable = facts.running_trainers.contains(dir);
        ensure(!is_untouchable, || format!("{dir:?} was changed under a running trainer")).and_then(|()| {
            match world.style {
                _ if dir != world.worker() && dir != world.tagged_worker() => Ok(()),
                Style::Snapshot => ensure(!dir.join(keys::FINISHED).exists(), || {
                    "the worker has .finished during an install".into()
                }),
                _ => check_worker(world, &facts, dir).map(drop),
            }
        })
    };
    world.require(verdict);
    let burnt = world.facts.lock().fuses.get_mut(dir).and_then(|(left, link)| {
        *left = left.saturating_sub(1);
        (*left == 0).then(|| link.clone())
    });
    let Some(link) = burnt else { return Ok(()) };
    world.count("death in an install");
    link.set(Health::Dead);
    Err(Error::new(Kind::Other, "killed"))
}

pub fn check_worker(world: &World, facts: &Facts, dir: &Path) -> Verdict<Option<usize>> {
    let files = read_files(dir);
    let is_finished = files.contains_key(keys::FINISHED);
    check_export(facts, world.style, &files, "the worker")?;
    check_markers(facts, world.style, &files).map_err(|fault| format!("on the worker {fault}"))?;
    let version =
        load(facts, world.style, files).map_err(|fault| format!("what the worker would load {fault}"))?;
    ensure(!is_finished || version == facts.last, || {
        "the worker has .finished before the last checkpoint".into()
    })
    .map(|()| version)
}

/// When a trainer is about to start: it resumes from a whole save, and from none older than the newest commit.
pub fn check_resume(world: &World, dir: &Path) -> Verdict<Option<usize>> {
    let facts = world.facts.lock();
    let files = read_files(dir);
    let folders = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let highest = folders.filter_map(|folder| number_of(folder.file_name().to_str()?)).max();
    ensure(world.style != Style::Folder || highest == named_by_markers(&files).pop_last(), || {
        format!("{dir:?} would resume from the half-written {highest:?}")
    })?;
    let version =
        load(&facts, world.style, files).map_err(|fault| format!("what {dir:?} resumes from {fault}"))?;
    let newest = facts.memo.head.newest.as_ref().and_then(|newest| facts.memo.version_of(newest));
    let abandoned = facts
        .memo
        .commits
        .iter()
        .filter(|commit| commit.abandoned.is_some())
        .filter_map(|commit| facts.memo.version_of(commit));
    let is_abandoned = version != newest && abandoned.into_iter().any(|abandoned| Some(abandoned) == version);
    ensure(version >= newest && !is_abandoned, || {
        format!("{dir:?} resumes from version {version:?}, and the newest is {newest:?}")
    })
    .map(|()| version)
}

/// After the run has finished and been pruned.
pub fn check_end(world: &World) -> Verdict {
    let facts = world.facts.lock();
    check_plain(world, &facts)?;
    let has = |key: &str| world.store.peek(key).is_some();
    ensure(has(keys::FINISHED) && has(keys::READY) && !has(keys::LOCK), || {
        "the markers are wrong at the end".into()
    })?;
    ensure(facts.last.is_some() && check_worker(world, &facts, &world.worker())? == facts.last, || {
        "the worker lacks the last checkpoint".into()
    })?;
    if facts.has_stragglers {
        return Ok(());
    }
    let homes = facts
        .memo
        .commits
        .iter()
        .chain(facts.memo.head.deltas.iter().map(|delta| &delta.commit))
        .filter_map(|commit| {
            facts.memo.known.get(&commit.id).map(|(_, homes)| homes).or(facts.memo.partial.get(&commit.id))
        })
        .flatten();
    let needed: BTreeSet<_> = homes.map(|(key, _)| key).collect();
    let is_leftover = |key: &String| {
        let is_collectable = [keys::OBJECTS, keys::ATTEMPTS, ".ckpt-sync/manifests/commit-"]
            .iter()
            .any(|start| key.starts_with(start));
        let is_of = |commit: &Commit| {
            key.strip_prefix(&commit.name).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '/']))
        };
        let is_of_no_commit = [".index", "checkpoint-", "step="].iter().any(|part| key.contains(part))
            && !facts.memo.commits.iter().any(is_of);
        is_collectable && !needed.contains(key) && !key.contains("found-") || is_of_no_commit
    };
    world
        .store
        .peek_all()
        .into_keys()
        .find(is_leftover)
        .map_or(Ok(()), |key| Err(format!("{key} was never collected")))
}

pub fn holds_lease(world: &World, process: &str) -> bool {
    world.facts.lock().memo.holder == process
}
