//! Which commits stay, and why. A pure function of the commits, head and the policy.

use std::collections::HashMap;
use std::time::Duration;

use super::commit::{Commit, Standing};
use super::head::Head;
use super::policy::{Policy, Reason, holding};
use super::time::Timestamp;

/// From the design: versions of a fixed name that stay when no rule is given.
const DEFAULT_FIXED_VERSIONS: usize = 5;

/// Long enough to notice a mistaken rollback after a weekend.
const DEFAULT_KEEP_ABANDONED: Duration = Duration::from_secs(7 * 24 * 3600);

/// Whether the latest save lies below the newest commit, as when a trainer starts without resuming.
pub fn is_halted<'a>(commits: impl IntoIterator<Item = &'a Commit>, head: &Head) -> bool {
    let newest = head.newest.as_ref().map_or(0, |commit| commit.sequence);
    commits.into_iter().any(|c| c.is_current() && c.standing == Standing::Behind && c.sequence > newest)
}

/// Each kept commit, newest first, with its reasons to stay. One with no reason may be dropped.
pub fn apply<'a>(
    policy: &Policy,
    commits: impl IntoIterator<Item = &'a Commit>,
    head: &Head,
    now: Timestamp,
) -> Vec<(&'a Commit, Vec<Reason>)> {
    let mut commits: Vec<_> = commits.into_iter().filter(|commit| commit.is_kept()).collect();
    commits.sort_by_key(|commit| std::cmp::Reverse(commit.age_order()));
    let halted = is_halted(commits.iter().copied(), head);
    let named = |name: &String| commits.iter().find(|commit| commit.is_resumable() && commit.name == *name);
    let best = head.best.iter().chain(head.newest.iter().flat_map(|newest| &newest.best));
    let best: Vec<_> = best.filter_map(named).map(|commit| commit.id.clone()).collect();
    let (mut newer, mut versions) = (0, HashMap::<&str, usize>::new());
    let judge = |commit: &'a Commit| {
        let is = |other: &Option<Commit>| other.as_ref().is_some_and(|other| other.id == commit.id);
        let mut reasons = holding([
            (is(&head.newest), Reason::Newest),
            (is(&head.plain) && !is(&head.newest), Reason::StateFile),
            (head.pins.contains(&commit.id), Reason::Pinned),
            (best.contains(&commit.id), Reason::Best),
            (head.restored.as_ref() == Some(&commit.id), Reason::Restored),
            (commit.standing == Standing::Adopted, Reason::Adopted),
            (halted, Reason::Halted),
        ]);
        let newer_versions = versions.entry(&commit.name).or_default();
        reasons.extend(match (commit.abandoned, commit.step) {
            (Some(since), _) => holding([(
                now.since(since) < policy.keep_abandoned.unwrap_or(DEFAULT_KEEP_ABANDONED),
                Reason::Abandoned,
            )]),
            // A fixed name has a step where the trainer writes one into the file.
            (None, Some(_)) if policy.has_no_rule() => {
                holding([(*newer_versions < DEFAULT_FIXED_VERSIONS, Reason::Named)])
            }
            (None, None) if policy.has_no_rule() => {
                holding([(newer < DEFAULT_FIXED_VERSIONS, Reason::Latest)])
            }
            (None, step) => policy.reasons(newer, step.unwrap_or(commit.sequence), now.since(commit.created)),
        });
        newer += usize::from(commit.is_resumable());
        *newer_versions += usize::from(commit.is_resumable());
        (commit, reasons)
    };
    commits.into_iter().map(judge).collect()
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::model::digest::Digest;
    use crate::model::id::CommitId;

    pub fn commit(sequence: u64, step: Option<u64>) -> Commit {
        Commit {
            id: CommitId::unique(),
            sequence,
            name: format!("ckpt-{sequence}"),
            step,
            layout: "tensorflow".into(),
            standing: Standing::Regular,
            created: Timestamp::from_nanos(sequence as i64 * 1_000_000_000),
            files: 3,
            bytes: 1 << 30,
            manifest_sha256: Digest::of(""),
            source: crate::model::id::token(),
            best: None,
            shares: false,
            copy_of: None,
            abandoned: None,
            dropped: None,
        }
    }

    fn named_run() -> (Vec<Commit>, Head) {
        let commits: Vec<_> = (1..=10).map(|n| commit(n, Some(n * 100))).collect();
        let head = Head { newest: commits.last().cloned(), ..Head::default() };
        (commits, head)
    }

    fn kept(policy: Policy, commits: &[Commit], head: &Head) -> Vec<u64> {
        let verdicts = apply(&policy, commits, head, Timestamp::from_nanos(10_000_000_000));
        verdicts.iter().filter(|(_, reasons)| !reasons.is_empty()).map(|(c, _)| c.sequence).collect()
    }

    fn keep(count: usize) -> Policy {
        Policy { keep: Some(count), ..Policy::default() }
    }

    #[test]
    fn by_default_named_checkpoints_stay_and_five_versions_of_fixed_names() {
        let (commits, head) = named_run();
        assert_eq!(kept(Policy::default(), &commits, &head).len(), 10);
        let commits: Vec<_> = (1..=10).map(|n| commit(n, None)).collect();
        let head = Head { newest: commits.last().cloned(), ..Head::default() };
        assert_eq!(kept(Policy::default(), &commits, &head), [10, 9, 8, 7, 6]);
    }

    #[test]
    fn keep_spares_the_pinned_the_restored_the_adopted_and_the_one_the_state_file_names() {
        let (mut commits, mut head) = named_run();
        commits[0].standing = Standing::Adopted;
        head.pins.push(commits[1].id.clone());
        head.restored = Some(commits[2].id.clone());
        head.plain = Some(commits[6].clone());
        assert_eq!(kept(keep(2), &commits, &head), [10, 9, 7, 3, 2, 1]);
    }

    #[test]
    fn rules_add_up() {
        let (commits, head) = named_run();
        let policy =
            Policy { keep_every: Some(300), keep_within: Some(Duration::from_secs(3)), ..Policy::default() };
        assert_eq!(kept(policy, &commits, &head), [10, 9, 8, 6, 3]);
    }

    #[test]
    fn a_late_upload_of_an_old_step_does_not_push_out_a_newer_one() {
        let (mut commits, head) = named_run();
        commits.push(commit(11, Some(50)));
        assert_eq!(kept(keep(2), &commits, &head), [10, 9]);
    }

    #[test]
    fn a_damaged_commit_does_not_count_towards_keep() {
        let (mut commits, mut head) = named_run();
        commits[9].standing = Standing::Damaged;
        head.newest = Some(commits[8].clone());
        assert_eq!(kept(keep(2), &commits, &head), [10, 9, 8]);
    }

    #[test]
    fn abandoned_commits_stay_for_their_own_period_and_push_out_nothing() {
        let (mut commits, mut head) = named_run();
        commits[9].abandoned = Some(Timestamp::from_nanos(9_000_000_000));
        commits[8].abandoned = Some(Timestamp::from_nanos(1_000_000_000));
        head.newest = Some(commits[7].clone());
        let policy = Policy { keep_abandoned: Some(Duration::from_secs(5)), ..keep(2) };
        assert_eq!(kept(policy, &commits, &head), [10, 8, 7]);
    }

    #[test]
    fn a_save_below_the_newest_halts_pruning() {
        let (mut commits, head) = named_run();
        commits.push(Commit { standing: Standing::Behind, ..commit(11, Some(50)) });
        assert_eq!(kept(keep(1), &commits, &head).len(), 11);
    }
}
