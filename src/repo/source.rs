//! A checkpoint that a reader can install: a commit, one that deltas lead to, or another program's.

use std::sync::Arc;

use super::chain::Chain;
use super::foreign::Foreign;
use crate::model::commit::{CheckpointLabel, Commit};
use crate::model::delta::LONGEST_CHAIN;
use crate::model::head::Head;
use crate::model::id::CommitId;
use crate::model::time::Timestamp;

#[derive(Clone)]
pub enum Source {
    Commit(Arc<Commit>),
    /// One that deltas lead to.
    Chained(Arc<Chain>),
    Foreign(Arc<Foreign>),
}

impl From<&Commit> for Source {
    fn from(commit: &Commit) -> Self {
        Self::Commit(Arc::new(commit.clone()))
    }
}

impl Source {
    pub fn id(&self) -> &CommitId {
        match self {
            Self::Commit(commit) => &commit.id,
            Self::Chained(chain) => &chain.commit().id,
            Self::Foreign(foreign) => &foreign.id,
        }
    }

    /// `None` for another program's checkpoint.
    pub fn commit(&self) -> Option<&Commit> {
        match self {
            Self::Commit(commit) => Some(commit),
            Self::Chained(chain) => Some(chain.commit()),
            Self::Foreign(_) => None,
        }
    }

    /// `None` also for a delta.
    pub fn full_commit(&self) -> Option<&Commit> {
        self.commit().filter(|_| !matches!(self, Self::Chained(chain) if chain.is_ahead()))
    }

    pub fn step(&self) -> Option<u64> {
        match self {
            Self::Commit(commit) => commit.step,
            Self::Chained(chain) => chain.commit().step,
            Self::Foreign(foreign) => foreign.checkpoint.step,
        }
    }

    pub fn layout(&self) -> &str {
        match self {
            Self::Commit(commit) => &commit.layout,
            Self::Chained(chain) => &chain.commit().layout,
            Self::Foreign(foreign) => foreign.checkpoint.layout.name(),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Commit(commit) => &commit.name,
            Self::Chained(chain) => &chain.commit().name,
            Self::Foreign(foreign) => &foreign.checkpoint.name,
        }
    }

    /// The id that the checkpoint first came under.
    pub fn version(&self) -> &CommitId {
        self.commit().map_or(self.id(), Commit::version)
    }

    /// The full commit that this delta is ahead of. `None` if the reader `has` that commit or a later one already.
    pub fn full_before(&self, has: impl Fn(&CommitId) -> bool) -> Option<Self> {
        let Self::Chained(chain) = self else { return None };
        let later = chain.deltas.iter().take(chain.ahead).map(|delta| &delta.commit.id);
        let is_there = later.chain(&chain.full.copy_of).chain([&chain.full.id]).any(has);
        let deltas = chain.deltas.get(chain.ahead..).unwrap_or_default().to_vec();
        (chain.is_ahead() && !is_there).then(|| match deltas.is_empty() {
            true => (&chain.full).into(),
            false => Self::Chained(Arc::new(Chain { deltas, full: chain.full.clone(), ahead: 0 })),
        })
    }

    /// With head's chain only if the commit is one of its deltas.
    pub fn full_or_delta(head: &Head, commit: &Commit) -> Self {
        if head.has_delta(&commit.id) { Self::within(head, commit) } else { commit.into() }
    }

    /// A full commit, or a delta that is ahead of the newest, with the deltas that lead to it.
    pub fn within(head: &Head, commit: &Commit) -> Self {
        let ahead = head.ahead().iter().position(|delta| delta.commit.id == commit.id).map_or(0, |at| at + 1);
        let full = head.newest.as_ref().filter(|_| ahead > 0).unwrap_or(commit);
        let leading = &head.deltas[..head.deltas_up_to(full).unwrap_or(0) + ahead];
        let deltas: Vec<_> = leading.iter().rev().take(LONGEST_CHAIN).cloned().collect();
        if deltas.is_empty() {
            return commit.into();
        }
        Self::Chained(Arc::new(Chain { deltas, full: full.clone(), ahead }))
    }
}

impl From<&Source> for CheckpointLabel {
    fn from(source: &Source) -> Self {
        let created = match source {
            Source::Commit(commit) => commit.created,
            Source::Chained(chain) => chain.commit().created,
            Source::Foreign(foreign) => Timestamp::from_nanos(foreign.checkpoint.written().end),
        };
        Self { version: source.version().clone(), name: source.name().into(), step: source.step(), created }
    }
}
