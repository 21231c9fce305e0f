//! Judges the shares of all nodes together, as one directory would be: no file may be missing, and no signal on the
//! leader's disk speaks for another node's files. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use super::checkpoint::{Checkpoint, Status};
use super::finding::Finding;
use super::kind::Layout;
use super::names::{self, family};
use super::precedent::{FileCounts, MODELS, SizeDoubt};
use super::save_names::are_kin;
use super::shards;
use super::units::{self, Unit};
use crate::config::description::Description;
use crate::model::commit::Commit;
use crate::model::evidence::Evidence;
use crate::model::id::CommitId;
use crate::model::manifest::Manifest;
use crate::model::node::{Node, NodeKind, Stamp};
use crate::model::path::RelPath;
use crate::model::share::Offer;

pub struct AllShares<'a> {
    /// The leader's, which has the signal.
    checkpoint: &'a Checkpoint,
    /// Each with its node's rank. The leader's comes first.
    offers: &'a [(u32, Offer)],
    /// Sorted by path.
    files: Vec<Node>,
    listed: BTreeSet<&'a str>,
}

/// What the latest checkpoints of this many nodes were made of.
#[derive(Default)]
pub struct Precedents {
    /// `None` for a commit of another number of nodes.
    commits: BTreeMap<CommitId, Option<FileCounts>>,
    /// The last checkpoint that had fewer files than those before. If the trainer now saves less, only that one is held back.
    short: Option<(String, Option<u64>, FileCounts)>,
}

impl Precedents {
    /// The commits that a checkpoint is set against, the latest first. One of them is confirmed, if any is.
    pub fn choose<'a>(commits: &'a [Commit], checkpoint: &Checkpoint) -> Vec<&'a Commit> {
        let is_renamed = |commit: &Commit| {
            (commit.continues.is_some() || checkpoint.habits.continues.is_some())
                && commit.series() == checkpoint.series()
        };
        let is_model = |commit: &&Commit| {
            commit.is_resumable() && (are_kin(&commit.name, &checkpoint.name) || is_renamed(commit))
        };
        let (mut names, latest_first) = (BTreeSet::new(), || commits.iter().rev().filter(is_model));
        let mut models: Vec<_> =
            latest_first().filter(|commit| names.insert(&commit.name)).take(MODELS).collect();
        if !models.iter().any(|commit| commit.evidence.confirms()) {
            models.extend(latest_first().find(|commit| commit.evidence.confirms()));
        }
        models
    }

    /// Forgets all other commits, and returns those whose manifests have yet to be read.
    pub fn keep_only<'a>(&mut self, models: &[&'a Commit]) -> Vec<&'a Commit> {
        self.commits.retain(|id, _| models.iter().any(|model| model.id == *id));
        models.iter().copied().filter(|model| !self.commits.contains_key(&model.id)).collect()
    }

    pub fn learn(&mut self, manifest: &Manifest, layout: Layout, nodes: u32) {
        let own = manifest.data_files().filter(|(entry, _)| !entry.shared && !entry.attached);
        let files: Vec<_> = own.map(|(entry, _)| entry.node()).collect();
        let base = kinds_base(layout, &manifest.name);
        let counts = FileCounts::of(base, &Vec::from_iter(&files), described(layout), true);
        self.commits.insert(manifest.id.clone(), (manifest.nodes == Some(nodes)).then_some(counts));
    }

    pub fn learn_short(&mut self, all: &AllShares) {
        self.short = Some((all.checkpoint.name.clone(), all.checkpoint.step, all.counts(true)));
    }

    /// The unconfirmed `models` that have all that a confirmed save has, and so were whole too.
    pub fn proven_by(&self, whole: &AllShares, models: &[&Commit]) -> Vec<CommitId> {
        let counts = whole.counts(false);
        let is_proven = |model: &&&Commit| {
            !model.evidence.confirms()
                && model.step < whole.checkpoint.step
                && self.counts(model).is_some_and(|earlier| earlier.has_all_of(&counts))
        };
        models.iter().filter(is_proven).map(|model| model.id.clone()).collect()
    }

    fn counts(&self, commit: &Commit) -> Option<&FileCounts> {
        self.commits.get(&commit.id)?.as_ref()
    }

    /// Those that show which files a save must have.
    fn latest(&self, models: &[&Commit], checkpoint: &Checkpoint) -> Vec<&FileCounts> {
        let is_between = |(name, step, _): &&(String, Option<u64>, FileCounts)| {
            are_kin(name, &checkpoint.name)
                && *name != checkpoint.name
                && models.first().is_none_or(|newest| newest.step < *step)
        };
        let short = self.short.iter().filter(is_between).map(|(.., counts)| counts);
        let has_confirmed = models.iter().any(|model| model.evidence.confirms());
        let whole = models.iter().filter(|model| model.evidence.confirms() || !has_confirmed);
        short.chain(whole.filter_map(|model| self.counts(model))).take(MODELS).collect()
    }
}

impl<'a> AllShares<'a> {
    pub fn new(checkpoint: &'a Checkpoint, offers: &'a [(u32, Offer)]) -> Self {
        let sizes: BTreeMap<_, _> = offers.iter().rev().flat_map(|(_, offer)| &offer.files).collect();
        let file = |(path, size): (&RelPath, &u64)| {
            Node::new(path.clone(), NodeKind::File, 0, Stamp { size: *size, ..Stamp::default() })
        };
        let listed = offers.iter().flat_map(|(_, offer)| &offer.listed).map(String::as_str).collect();
        Self { checkpoint, offers, files: sizes.into_iter().map(file).collect(), listed }
    }

    fn own_files(&self) -> Vec<&Node> {
        let Checkpoint { shared, attached, .. } = self.checkpoint;
        self.files
            .iter()
            .filter(|node| !shared.contains(&node.path) && !attached.contains_key(&node.path))
            .collect()
    }

    fn kinds_base(&self) -> &str {
        kinds_base(self.checkpoint.layout, &self.checkpoint.name)
    }

    fn counts(&self, only_the_save: bool) -> FileCounts {
        FileCounts::of(self.kinds_base(), &self.own_files(), described(self.checkpoint.layout), only_the_save)
    }

    fn others(&self) -> impl Iterator<Item = &Offer> {
        self.offers.iter().skip(1).map(|(_, offer)| offer)
    }

    /// The checkpoint has at least `ranks` ranks, and the `models` are those that `Precedents::choose` gave.
    pub fn judge(&self, precedents: &Precedents, models: &[&Commit], ranks: u64) -> Finding {
        let (checkpoint, description) = (self.checkpoint, described(self.checkpoint.layout));
        let unit = Unit::folder(&checkpoint.name, self.own_files());
        let has = |path: &str| self.files.binary_search_by(|node| node.path.as_str().cmp(path)).is_ok();
        let absent = self.listed.iter().find(|path| !has(path));
        let fault = shards::fault(&checkpoint.name, &self.files)
            .filter(|_| checkpoint.layout.has_state_file())
            .or(absent.map(|absent| format!("no node has {absent:?}, which its index lists")))
            .or_else(|| {
                units::missing_rank(
                    &unit,
                    description,
                    units::stated_ranks(&unit, description).or(Some(ranks)),
                )
            });
        if let Some(fault) = fault {
            return Finding::Contradicted(fault);
        }
        let counts = self.counts(false);
        let indexed: BTreeSet<_> =
            self.listed.iter().map(|path| family(names::relative(self.kinds_base(), path))).collect();
        let latest = precedents.latest(models, checkpoint);
        if let Some(gap) =
            counts.lacks(&latest, |kind| !indexed.contains(kind)).filter(|_| !self.may_be_smaller())
        {
            return Finding::Gap(gap);
        }
        let confirmed = models.iter().filter(|model| model.evidence.confirms());
        let confirmed: Vec<_> = confirmed.filter_map(|model| precedents.counts(model)).collect();
        self.evidence(&counts, &confirmed, models.is_empty())
    }

    /// A known trainer's last save has its signal, and may well be smaller than those before.
    fn may_be_smaller(&self) -> bool {
        self.checkpoint.layout != Layout::Numbered && self.others().all(|offer| offer.has_finished)
    }

    /// Without a `confirmed` save to set them against, each share needs evidence of its own.
    fn evidence(&self, counts: &FileCounts, confirmed: &[&FileCounts], is_first: bool) -> Finding {
        let (name, own) = (self.kinds_base(), &self.checkpoint.evidence);
        if let Some(why) = own.doubt().filter(|_| self.checkpoint.status == Status::Unconfirmed) {
            return Finding::Unusual(why.into());
        }
        // Coach and TensorFlow write their state file only once every shard has been saved.
        let is_signalled = self.checkpoint.layout.has_state_file() && own.confirms();
        if is_signalled
            || self.offers.len() > 1 && self.others().all(|offer| offer.evidence == Evidence::Succession)
        {
            return Finding::Confirmed(if own.confirms() { own.clone() } else { Evidence::Succession });
        }
        let is_indexed =
            |path: &RelPath| self.offers.iter().take(1).any(|(_, own)| own.listed.contains(path.as_str()));
        let by_itself = |offer: &Offer| {
            let is_covered = match offer.files.is_empty() {
                // The node has had a whole save's time to show that it has no part in this series.
                true => !is_first,
                false => offer.files.keys().all(is_indexed) || offer.has_gap && self.may_be_smaller(),
            };
            offer.evidence.doubt().filter(|_| !is_covered).map(String::from)
        };
        let by_precedent = |offer: &Offer| {
            let unproven = offer.unproven.iter().filter(|path| !is_indexed(path));
            match counts.size_doubt(confirmed, name, unproven, offer.has_outlived)? {
                SizeDoubt::Other(_) if offer.evidence.confirms() => None,
                SizeDoubt::Smaller(_) if self.may_be_smaller() => None,
                SizeDoubt::Other(why) | SizeDoubt::Smaller(why) => Some(why),
            }
        };
        let doubt = |offer| if confirmed.is_empty() { by_itself(offer) } else { by_precedent(offer) };
        let doubts =
            self.offers.iter().filter_map(|(rank, offer)| Some((offer.has_gap, rank, doubt(offer)?)));
        match doubts.min_by_key(|(has_gap, ..)| !has_gap) {
            Some((false, rank, why)) if confirmed.is_empty() => {
                Finding::Open(format!("on node {rank}, {why}"))
            }
            Some((_, rank, why)) => Finding::AwaitsSignal(format!("on node {rank}, {why}")),
            None => Finding::Confirmed(if own.confirms() { own.clone() } else { Evidence::Precedent }),
        }
    }
}

/// The name from which the kinds of a save's files are told. An unknown trainer's save is named after whichever part the
/// leader holds, and that changes when ranks move, so its kinds go by the files' own names.
fn kinds_base(layout: Layout, name: &str) -> &str {
    if layout == Layout::Numbered { "" } else { name }
}

/// A layout that is code names no marker and no rank's file.
fn described(layout: Layout) -> &'static Description {
    static BLANK: LazyLock<Description> = LazyLock::new(Description::default);
    layout.description().unwrap_or(&BLANK)
}
