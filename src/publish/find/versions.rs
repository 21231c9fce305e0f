//! Takes one whole version of each group of run files as it changes. A small file is read into memory, so its version
//! outlives the next rewrite. A large one is held open, and copied only where the trainer is known to write over it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::disk::open_file::OpenFile;
use crate::disk::state_dir::StateDir;
use crate::disk::{blocking, database};
use crate::error::{Kind, Result};
use crate::layout::run_files::{self, FileGroup, GroupKind, Timing};
use crate::layout::{LONG_REST, LocalTree, Tree, exports, files, missing_part};
use crate::model::account::{Cause, NotSafe};
use crate::model::limits::MIB;
use crate::model::node::Node;
use crate::model::path::RelPath;
use crate::model::time;
use crate::side::{Capture, CaptureRules, capture, judge_closed};

/// A note up to this size is read whenever it changes, and up to the second size all of them are.
const IN_MEMORY_BYTES: u64 = MIB;
const ALL_IN_MEMORY_BYTES: u64 = 32 * MIB;
/// Large state that is rewritten more often than this is copied at a save, since no upload would outrun the next rewrite.
const SHORT_LIFE_NS: i64 = 10_000_000_000;
/// Up to this size, a file that is named as state is copied before its pace is known.
const COPIED_STATE_BYTES: u64 = 64 * MIB;

pub struct Version {
    pub group: FileGroup,
    /// The folders that lead to its files, whose modes may keep those private.
    pub folders: Vec<Node>,
    /// A file that the bucket has already is not held.
    pub files: BTreeMap<RelPath, Arc<OpenFile>>,
    /// When the trainer began to write it, as far as we saw, and how long after the version before.
    pub written_ns: i64,
    pub interval_ns: i64,
    pub seen: Instant,
    /// It was read so soon after its write that another write may have left the same stamp.
    is_provisional: bool,
    /// It was judged as the file of a trainer that may have died in it.
    is_after_death: bool,
}

impl Version {
    pub fn changed_ns(&self) -> i64 {
        self.group.nodes.iter().map(|node| node.changed_ns).max().unwrap_or(0)
    }

    /// Whether it was taken when a commit had all of it already.
    pub fn was_sent(&self) -> bool {
        self.files.is_empty() && self.group.files().next().is_some()
    }

    /// Whether its bytes can still be read. It blocks.
    pub fn is_intact(&self) -> bool {
        !self.was_sent() && self.files.values().all(|file| file.check().is_ok())
    }
}

/// What is known of one group.
#[derive(Clone, Default)]
pub struct Versions {
    /// The latest that was whole.
    pub whole: Option<Arc<Version>>,
    /// Why the files are not that version, if they are not.
    pub later: Option<Unfinished>,
    /// The files of an export that we have seen in more than one version.
    rewritten: BTreeSet<RelPath>,
}

#[derive(Clone)]
pub struct Unfinished {
    pub fault: NotSafe,
    begun_ns: i64,
    nodes: Vec<Node>,
    /// When it last changed.
    pub seen: Instant,
}

impl Unfinished {
    /// Whether waiting is unlikely to mend it.
    pub fn is_lasting(&self) -> bool {
        self.fault.cause == Cause::Unreadable
    }

    pub fn holds_weights(&self) -> bool {
        files::holds_weights(&self.nodes)
    }
}

#[derive(Clone, Copy)]
pub struct Taker<'a> {
    pub state: &'a Arc<StateDir>,
    pub tree: &'a LocalTree,
    pub rules: CaptureRules,
    /// An upload has been lost to a rewrite, so large files are copied too.
    pub copies_rewritten: bool,
    pub copy_limit: u64,
    /// A commit may need the present version. Otherwise a large database is not worth a copy.
    pub is_needed: bool,
    pub is_at_rest: bool,
    /// The user or a clean end says that nothing is half written.
    pub is_vouched: bool,
    /// Other nodes hold the rest of an export.
    pub has_shares: bool,
}

/// Brings `known` up to the `groups`, and forgets those that are gone.
pub async fn refresh(
    known: &mut BTreeMap<String, Versions>,
    groups: BTreeMap<String, FileGroup>,
    taker: Taker<'_>,
) {
    known.retain(|name, _| groups.contains_key(name));
    let mut room = ALL_IN_MEMORY_BYTES;
    for (name, group) in groups {
        let bytes: u64 = group.files().map(|node| node.stamp.size).sum();
        let goes_with_saves = run_files::timing(&name, group.kind) == Timing::WithSaves;
        let is_small =
            (group.kind != GroupKind::Export || goes_with_saves) && bytes <= IN_MEMORY_BYTES.min(room);
        room -= if is_small { bytes } else { 0 };
        let versions = known.entry(name.clone()).or_default();
        // A trainer may close a file of an unknown format, and die before it has written the rest.
        let is_after_death = taker.rules.writer_may_be_killed && group.kind == GroupKind::Export;
        versions.whole.take_if(|whole| {
            is_after_death
                && !whole.is_after_death
                && whole.group.nodes == group.nodes
                && whole.seen.elapsed() < taker.rules.settle
        });
        let is_frequent = versions.whole.as_ref().is_some_and(|whole| whole.interval_ns < SHORT_LIFE_NS);
        let needs_copy = taker.is_needed
            && goes_with_saves
            && (is_frequent || group.is_state() && bytes <= COPIED_STATE_BYTES);
        let is_taken = |whole: &Arc<Version>| {
            let is_exposed = needs_copy && whole.files.values().any(|file| !file.is_private());
            whole.group.nodes == group.nodes && !whole.is_provisional && !is_exposed
        };
        if versions.whole.as_ref().is_some_and(is_taken) {
            versions.later = None;
        } else if let Some(path) = versions.awaited_file(&group, taker.rules).filter(|_| !taker.is_vouched) {
            let fault =
                NotSafe::save(Cause::Incomplete, &name, &format!("{path:?} has not been written anew"));
            versions.note(group, Err(fault), is_small, taker);
        } else if is_small || taker.is_needed || group.kind != GroupKind::Database {
            // A small file that is meant to be empty, or is no JSON despite its name, is recorded once nothing better can come.
            let has_rested = versions.later.as_ref().is_some_and(|later| {
                later.nodes == group.nodes && later.seen.elapsed() >= taker.rules.settle
            });
            let is_first =
                versions.whole.is_none() && !taker.state.ledger().run_files.contains_key(name.as_str());
            let was_recorded =
                group.nodes.iter().any(|node| taker.state.ledger().run_files.contains_key(&node.path));
            let is_as_meant = group.kind == GroupKind::Note
                && !taker.rules.writer_may_be_killed
                && (is_first || has_rested || taker.is_at_rest);
            let taker = Taker {
                rules: CaptureRules {
                    checks_formats: taker.rules.checks_formats && !is_as_meant,
                    ..taker.rules
                },
                copies_rewritten: taker.copies_rewritten && was_recorded || needs_copy,
                ..taker
            };
            let taken = taker.take(&name, &group, is_small).await.unwrap_or_else(|error| {
                Err(match error.kind {
                    Kind::Changed => NotSafe::file(Cause::Incomplete, &name, "keeps changing"),
                    _ => NotSafe::file(Cause::Unreadable, &name, &format!("cannot be taken: {error}")),
                })
            });
            versions.note(group, taken, is_small, taker);
        }
    }
}

/// How much longer the exports and the new files have to be left alone. A note that never rests does not count.
pub fn until_settled(known: &BTreeMap<String, Versions>, settle: Duration) -> Duration {
    let never_rests = |whole: &Version| {
        whole.interval_ns <= settle.as_nanos() as i64 && whole.group.kind != GroupKind::Export
    };
    let changing = known.values().filter_map(|versions| match (&versions.later, &versions.whole) {
        (_, Some(whole)) if never_rests(whole) => None,
        (Some(later), _) => Some(later.seen).filter(|_| later.holds_weights()),
        (None, whole) => whole.as_ref().map(|whole| whole.seen),
    });
    changing.max().map_or(Duration::ZERO, |seen| settle.saturating_sub(seen.elapsed()))
}

pub fn last_change(known: &BTreeMap<String, Versions>) -> Option<Instant> {
    let times = |versions: &Versions| {
        [versions.whole.as_ref().map(|whole| whole.seen), versions.later.as_ref().map(|later| later.seen)]
    };
    known.values().flat_map(times).flatten().max()
}

type Taken = Result<BTreeMap<RelPath, Arc<OpenFile>>, NotSafe>;

impl Versions {
    /// A file of an export that is still the old one, although it came just after one that has now been written anew.
    fn awaited_file(&self, group: &FileGroup, rules: CaptureRules) -> Option<RelPath> {
        let whole = self.whole.as_ref().filter(|_| group.kind == GroupKind::Export)?;
        let (opener, mates) = exports::unfinished_rewrite(&whole.group.nodes, &group.nodes)?;
        let still =
            self.later.as_ref().filter(|later| later.nodes == group.nodes && !rules.writer_may_be_killed);
        let outlived = still.map_or(Duration::ZERO, |later| later.seen.elapsed());
        let is_awaited = |mate: &&Node| {
            // A tokenizer may have been saved only once, and the trainer shows that by going on without it.
            let usual = Duration::from_nanos(mate.written_ns.abs_diff(opener.written_ns));
            let is_habit = files::is_weights(mate) || self.rewritten.contains(&mate.path);
            outlived < if is_habit { LONG_REST } else { rules.settle + usual * 3 }
        };
        mates.into_iter().find(is_awaited).map(|mate| mate.path.clone())
    }

    fn note(&mut self, group: FileGroup, taken: Taken, is_small: bool, taker: Taker) {
        let last_ns = group.nodes.iter().map(|node| node.written_ns).max().unwrap_or(0);
        let under_way = self.later.take();
        // A database is always open, so a failure to copy it says nothing of when it was written.
        let begun_ns = under_way.as_ref().filter(|_| !is_small && group.kind != GroupKind::Database);
        let written_ns = begun_ns.map_or(last_ns, |later| later.begun_ns);
        let files = match taken {
            Ok(files) => files,
            Err(fault) => {
                let still = under_way.filter(|later| later.nodes == group.nodes);
                let seen = still.map_or_else(Instant::now, |later| later.seen);
                return self.later =
                    Some(Unfinished { fault, begun_ns: written_ns, nodes: group.nodes, seen });
            }
        };
        let before = self.whole.take();
        if let Some(before) = before.as_ref().filter(|_| group.kind == GroupKind::Export) {
            self.rewritten.extend(
                exports::rewritten(&before.group.nodes, &group.nodes).map(|(old, _)| old.path.clone()),
            );
        }
        let (interval_ns, seen) = match &before {
            Some(before) if before.group.nodes == group.nodes => (before.interval_ns, before.seen),
            Some(before) => (written_ns.saturating_sub(before.written_ns).saturating_abs(), Instant::now()),
            None => (i64::MAX, Instant::now()),
        };
        let paths = group.nodes.iter().flat_map(|node| node.path.ancestors());
        let folders: BTreeMap<_, _> =
            paths.filter_map(|path| Some((path.clone(), taker.tree.node(path.as_str())?))).collect();
        let is_young = |node: &Node| time::age(node.changed_ns) < time::CLOCK_TICKS;
        self.whole = Some(Arc::new(Version {
            is_after_death: taker.rules.writer_may_be_killed,
            is_provisional: is_small && time::stamps_are_ours() && group.files().any(is_young),
            folders: folders.into_values().cloned().collect(),
            group,
            files,
            written_ns,
            interval_ns,
            seen,
        }));
    }
}

impl Taker<'_> {
    async fn take(self, name: &str, group: &FileGroup, is_small: bool) -> Result<Taken> {
        let (state, ledger) = (self.state, self.state.ledger());
        let is_sent = |node: &Node| ledger.run_file_content(&node.path, node.stamp).is_some();
        let nodes: Vec<_> = group.files().cloned().collect();
        if !is_small && nodes.iter().all(is_sent) {
            return Ok(Ok(BTreeMap::new()));
        }
        if group.kind == GroupKind::Database && nodes.iter().all(Node::is_file) {
            let (owner, parts) = (state.clone(), nodes.clone());
            if let Some(copies) = blocking(move || database::copy(&owner, &parts, is_small)).await? {
                return Ok(Ok(nodes.into_iter().map(|node| node.path).zip(copies).collect()));
            }
        }
        let mut files = BTreeMap::new();
        for node in &nodes {
            let captured = match is_small && node.is_file() {
                true => self.read(node).await?,
                false => capture(state, node, CaptureRules { settle: Duration::ZERO, ..self.rules }).await?,
            };
            match captured {
                Capture::Taken(file) if file.stamp() == node.stamp => files.insert(node.path.clone(), file),
                Capture::Taken(_) => return Err(OpenFile::changed(&node.path.under(&state.dir))),
                Capture::NotYet(fault) => return Ok(Err(fault)),
            };
        }
        if group.kind == GroupKind::Export
            && self.rules.checks_formats
            && !self.has_shares
            && let Some(fault) = missing_part(&nodes, &files, is_sent).await?
        {
            return Ok(Err(NotSafe::save(Cause::Incomplete, name, &fault)));
        }
        Ok(Ok(if self.copies_rewritten { self.protect(files).await } else { files }))
    }

    async fn read(self, node: &Node) -> Result<Capture> {
        let (state, path, stamp) = (self.state.clone(), node.path.under(&self.state.dir), node.stamp);
        let read = blocking(move || {
            let file = OpenFile::open(&path, stamp)?.inside(&state.dir)?;
            if file.has_writer() { Ok(None) } else { file.in_memory().map(Some) }
        });
        match read.await? {
            Some(file) => judge_closed(self.state, node, Arc::new(file), self.rules).await,
            None => Ok(Capture::open(node)),
        }
    }

    /// Without a copy the upload may still succeed.
    async fn protect(self, files: BTreeMap<RelPath, Arc<OpenFile>>) -> BTreeMap<RelPath, Arc<OpenFile>> {
        let state = self.state.clone();
        let (originals, limit) = (files.clone(), self.copy_limit);
        let copies = blocking(move || {
            let bytes: u64 = originals.values().map(|file| file.size()).sum();
            if bytes > limit.min(state.room.spare_bytes() / 3) {
                return Ok(originals);
            }
            let copy = |(path, file): (RelPath, Arc<OpenFile>)| match file.is_private() {
                true => Ok((path, file)),
                false => Ok((path, state.room.hold(file.duplicate(&state.spare_path()?)?))),
            };
            originals.into_iter().map(copy).collect()
        });
        copies.await.unwrap_or(files)
    }
}
