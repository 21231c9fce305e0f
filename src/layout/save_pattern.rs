//! Learns from a snapshot's history which files make up a save. That can end the wait for quiet, or
//! prolong it; with no history, quiet alone decides.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::files;
use super::names::family;
use crate::disk::ledger::Held;
use crate::model::id::CommitId;
use crate::model::node::{Node, Stamp};
use crate::model::path::RelPath;

/// More changes than one save makes to a small file.
const RESTLESS_CHANGES: u32 = 5;

type Stamps = BTreeMap<RelPath, Stamp>;

fn stamps<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Stamps {
    nodes.into_iter().map(|node| (node.path.clone(), node.stamp)).collect()
}

fn changed<'a>(nodes: &[&'a Node], since: &Stamps) -> Vec<&'a Node> {
    let is_new = |node: &&Node| since.get(&node.path).is_none_or(|was| !was.is_same_write(node.stamp));
    nodes.iter().copied().filter(is_new).collect()
}

/// Finds the small files that change all the time while the weights do not, such as a plot of the loss.
#[derive(Default)]
pub struct EverChanging {
    seen: Stamps,
    /// Each file's first and latest change in a row, and their count.
    streaks: BTreeMap<RelPath, (Instant, Instant, u32)>,
}

impl EverChanging {
    pub fn find(&mut self, nodes: &[&Node], settle: Duration) -> BTreeSet<RelPath> {
        let (news, now) = (changed(nodes, &self.seen), Instant::now());
        self.streaks.retain(|_, (_, latest, _)| now - *latest < settle);
        if news.iter().any(|node| files::is_weights(node)) {
            self.streaks.clear();
        } else {
            for node in &news {
                let (_, latest, count) = self.streaks.entry(node.path.clone()).or_insert((now, now, 0));
                (*latest, *count) = (now, count.saturating_add(1));
            }
        }
        if !news.is_empty() {
            self.seen = stamps(nodes.iter().copied());
        }
        let lasting = self
            .streaks
            .iter()
            .filter(|(_, (first, _, count))| *count >= RESTLESS_CHANGES && now - *first >= settle);
        lasting.map(|(path, _)| path.clone()).collect()
    }
}

#[derive(Default)]
pub struct SavePattern {
    seen: Stamps,
    /// The one file that changed last, and how many times in a row only it has.
    alone: Option<(RelPath, u32)>,
    base: Option<(CommitId, Vec<Node>)>,
    /// What each of the last two commits changed, the later first.
    saves: Vec<Vec<Node>>,
    /// The files of a save that is being waited for, and since when they have been so.
    awaited: Option<(Stamps, Instant)>,
}

impl SavePattern {
    pub fn note_commit(&mut self, base: Option<&Held>) {
        let Some(base) = base.filter(|base| self.base.as_ref().is_none_or(|(id, _)| *id != base.commit))
        else {
            return;
        };
        let nodes: Vec<_> = base.files().into_iter().filter(|node| !files::is_log(node)).collect();
        let before = stamps(self.base.iter().flat_map(|(_, nodes)| nodes));
        let save: Vec<_> = changed(&nodes.iter().collect::<Vec<_>>(), &before).into_iter().cloned().collect();
        if files::holds_weights(&save) {
            self.saves.insert(0, save);
            self.saves.truncate(2);
        }
        (self.base, self.awaited) = (Some((base.commit.clone(), nodes)), None);
    }

    fn since_commit<'a>(&self, nodes: &[&'a Node]) -> Vec<&'a Node> {
        changed(nodes, &stamps(self.base.iter().flat_map(|(_, nodes)| nodes)))
    }

    /// A file that is rewritten twice with nothing in between was a whole save the first time.
    pub fn is_solo(&mut self, nodes: &[&Node]) -> bool {
        let news = changed(nodes, &self.seen);
        if !news.is_empty() {
            let before =
                self.alone.take().filter(|(path, _)| *path == news[0].path).map_or(0, |(_, times)| times);
            let is_alone = news.len() == 1 && files::is_weights(news[0]);
            self.alone = is_alone.then(|| (news[0].path.clone(), before.saturating_add(1)));
            self.seen = stamps(nodes.iter().copied());
        }
        self.alone.as_ref().is_some_and(|(_, times)| *times >= 2)
    }

    /// Whether as many files of each kind of weights have been written as for the last commit, and the kind
    /// that ended that save has again come last.
    pub fn repeats_last_save(&self, nodes: &[&Node], last: &Node) -> bool {
        let (news, Some(save)) = (self.since_commit(nodes), self.saves.first()) else { return false };
        let kinds = |nodes: &mut dyn Iterator<Item = &Node>| {
            let mut kinds: Vec<_> =
                nodes.filter(|node| files::is_weights(node)).map(|node| family(node.path.as_str())).collect();
            kinds.sort();
            kinds
        };
        let ended = save.iter().max_by_key(|node| node.written_ns);
        ended.is_some_and(|ended| family(ended.path.as_str()) == family(last.path.as_str()))
            && news.contains(&last)
            && kinds(&mut news.iter().copied()) == kinds(&mut save.iter())
    }

    /// A file that both of the last saves rewrote and this one has not. If the next save leaves it alone too,
    /// the trainer has changed its ways.
    pub fn awaits(&mut self, nodes: &[&Node], settle: Duration) -> Option<RelPath> {
        let [later, earlier] = &self.saves[..] else { return None };
        let (news, earlier) = (self.since_commit(nodes), stamps(earlier));
        let is_usual =
            |node: &&Node| earlier.contains_key(&node.path) && !node.path.as_str().contains("best");
        let (now, present) = (stamps(news.iter().copied()), stamps(nodes.iter().copied()));
        let usual = later.iter().filter(is_usual).filter(|node| present.contains_key(&node.path));
        let (written, lacking): (Vec<_>, Vec<_>) = usual.partition(|node| now.contains_key(&node.path));
        let lacking =
            lacking.first().filter(|_| written.iter().any(|node| files::is_weights(node)))?.path.clone();
        match self.awaited.take() {
            Some((before, since)) if before == now => self.awaited = Some((before, since)),
            Some((before, since)) if since.elapsed() >= settle && before.keys().eq(now.keys()) => {
                self.saves.clear();
                return None;
            }
            _ => self.awaited = Some((now, Instant::now())),
        }
        Some(lacking)
    }
}
