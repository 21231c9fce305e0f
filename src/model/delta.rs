//! Delta commits. They form one chain in head, which always passes through the newest full commit. So those ahead of
//! it can always be rebuilt, and pruning, restores and the plain keys need not know of them.

use super::commit::{Commit, Delta};
use super::head::Head;
use super::id::CommitId;

/// A delta takes about 400 bytes in head, so this many keep it under 20 KiB.
pub const LONGEST_CHAIN: usize = 32;
/// How many deltas stay once a full copy has caught up with them. Only followers that lag need those.
const MOST_COVERED: usize = 8;

impl Head {
    /// How many deltas lead up to that full commit, if the chain passes through it.
    pub fn deltas_up_to(&self, full: &Commit) -> Option<usize> {
        let original = self.deltas.iter().position(|delta| *full.version() == delta.commit.id);
        let starts_there = self.deltas.first().is_some_and(|first| first.base == full.id);
        original.map(|index| index + 1).or(starts_there.then_some(0))
    }

    /// The deltas that have no full copy yet, oldest first.
    pub fn ahead(&self) -> &[Delta] {
        let covered = self.newest.as_ref().and_then(|newest| self.deltas_up_to(newest));
        covered.map_or(&[], |covered| &self.deltas[covered..])
    }

    /// Those of them that a restore may take. After a restore no node offers the files that it holds, so a delta of
    /// several nodes' shares would never get its full copy.
    pub fn restorable_deltas(&self) -> &[Delta] {
        if self.team.as_ref().is_some_and(|team| team.savers > 1) { &[] } else { self.ahead() }
    }

    /// The commit that followers install.
    pub fn followed(&self) -> Option<&Commit> {
        self.ahead().last().map(|delta| &delta.commit).or(self.newest.as_ref())
    }

    /// The delta that followers would be taken back from by a newest commit of that step, which is off the chain.
    pub fn delta_beyond(&self, step: Option<u64>) -> Option<&Commit> {
        self.ahead().last().map(|delta| &delta.commit).filter(|last| step.is_some() && last.step > step)
    }

    /// What the next delta must have as its base.
    pub fn chain_end(&self) -> Option<&Commit> {
        self.deltas.last().map(|delta| &delta.commit).or(self.newest.as_ref())
    }

    pub fn delta(&self, id: &CommitId) -> Option<&Delta> {
        self.deltas.iter().find(|delta| delta.commit.id == *id)
    }

    pub fn has_delta(&self, id: &CommitId) -> bool {
        self.delta(id).is_some()
    }

    /// Sends followers back to the newest full commit.
    pub fn withdraw_ahead(&mut self) {
        self.deltas.truncate(self.deltas.len() - self.ahead().len());
    }

    /// To be called after every change to head. It ends a chain that the newest commit has left, and shortens one
    /// from its old end, where a follower would fetch more than a full copy.
    pub fn trim_deltas(&mut self) {
        let Some(covered) = self.newest.as_ref().and_then(|newest| self.deltas_up_to(newest)) else {
            return self.deltas.clear();
        };
        if self.finished {
            self.deltas.truncate(covered);
        }
        let room = MOST_COVERED.min(LONGEST_CHAIN.saturating_sub(self.deltas.len() - covered));
        let mut path_bytes = 0u64;
        let is_of_use = |delta: &&Delta| {
            path_bytes = path_bytes.saturating_add(delta.stored_bytes);
            path_bytes < delta.commit.bytes
        };
        let useful = self.deltas[..covered].iter().rev().take(room).take_while(is_of_use).count();
        // The last of them is what ties the chain to the newest commit.
        self.deltas.drain(..covered.saturating_sub(useful.max(1)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::retention::tests::commit;

    fn push_delta(head: &mut Head, step: u64, stored_bytes: u64) {
        let base = head.chain_end().unwrap().id.clone();
        head.deltas.push(Delta { commit: commit(1, Some(step)), base, stored_bytes });
        head.trim_deltas();
    }

    fn commit_in_full(head: &mut Head, step: u64) {
        let original = head.deltas.iter().find(|delta| delta.commit.step == Some(step));
        head.newest =
            Some(Commit { copy_of: original.map(|delta| delta.commit.id.clone()), ..commit(1, Some(step)) });
        head.trim_deltas();
    }

    fn run(last: u64, stored_bytes: u64) -> Head {
        let mut head = Head::default();
        commit_in_full(&mut head, 0);
        (1..=last).for_each(|step| push_delta(&mut head, step, stored_bytes));
        head
    }

    fn steps(deltas: &[Delta]) -> Vec<u64> {
        deltas.iter().filter_map(|delta| delta.commit.step).collect()
    }

    #[test]
    fn deltas_stay_until_a_full_copy_has_passed_them_and_a_few_for_longer() {
        let mut head = run(14, 1);
        assert_eq!(head.ahead().len(), 14);
        commit_in_full(&mut head, 12);
        assert_eq!(steps(head.ahead()), [13, 14]);
        assert_eq!(steps(&head.deltas), (5..=14).collect::<Vec<_>>());
        (15..=43).for_each(|step| push_delta(&mut head, step, 1));
        assert_eq!((head.deltas.len(), head.ahead().len()), (LONGEST_CHAIN, LONGEST_CHAIN - 1));
    }

    #[test]
    fn covered_deltas_never_hold_more_than_one_checkpoint() {
        let mut head = run(6, 400 << 20);
        commit_in_full(&mut head, 5);
        assert_eq!(steps(&head.deltas), [4, 5, 6]);
    }

    #[test]
    fn a_full_commit_off_the_chain_ends_it_and_so_does_the_end_of_the_run() {
        let mut head = run(3, 1);
        commit_in_full(&mut head, 2);
        head.finished = true;
        head.trim_deltas();
        assert_eq!(steps(&head.deltas), [1, 2]);
        commit_in_full(&mut head, 9);
        assert_eq!(head.deltas, []);
    }
}
