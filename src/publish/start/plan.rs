//! What a starting publisher does about its directory. A pure function: work that continues head is published, a
//! directory with none is restored, and where a guess could lose work the user is asked.

use crate::config::Prefer;
use crate::model::start::StartKind;

/// The checkpoint that the directory's state file names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Local {
    #[default]
    Nothing,
    Newest,
    PartOfNewest,
    /// A commit other than the newest, now or once.
    Published,
    /// Never committed, and below the newest step.
    Behind,
    /// Never committed.
    Work {
        was_seen_complete: bool,
    },
}

/// How the directory stands to the bucket.
#[derive(Clone, Copy, Debug, Default)]
pub struct LocalFacts {
    pub checkpoint: Local,
    /// It holds a complete checkpoint with a name of its own, current or not.
    pub has_named_checkpoint: bool,
    /// It holds no file at all.
    pub is_blank: bool,
    /// It is known to descend from some commit.
    pub has_base: bool,
    /// It descends from the newest.
    pub continues: bool,
    /// A rollback or a reset has abandoned what it descends from.
    pub is_rewound: bool,
    pub was_interrupted: bool,
    /// A trainer under `exec` has started in it, and has not been seen to end well.
    pub was_attended: bool,
    /// An install was cut off in it.
    pub is_mixture: bool,
    /// The trainer resumes from the highest checkpoint, whole or not, and a whole one is here.
    pub resumes_blindly: bool,
}

/// What head offers, and what the user has said of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct HeadFacts {
    pub has_newest: bool,
    /// The newest commit has a step.
    pub is_named: bool,
    pub finished: bool,
    /// `--init-from` is set.
    pub has_seed: bool,
    pub prefer: Option<Prefer>,
    /// All the nodes of a job restore together.
    pub is_at_barrier: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Keep,
    /// Move half-written checkpoints aside.
    Tidy,
    Install {
        discards_work: bool,
    },
    /// Move every checkpoint aside, with the run's exports, and start from nothing.
    Abandon,
    /// Move this node's shares aside, since there is no commit and no other node need have the rest of them.
    DropShares,
    /// Stop, and tell the user why they must choose.
    Ask(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StartPlan {
    pub change: Change,
    /// Whether the checkpoint of `--init-from` goes in afterwards.
    pub seeds: bool,
    /// No trainer can be running, so side files and companions may come down too.
    pub may_change: bool,
    /// The trainer goes on from a commit, and not from work that deltas may be ahead with.
    pub withdraws_deltas: bool,
    pub withdraws_finished: bool,
}

impl StartPlan {
    pub const KEEP: Self = Self {
        change: Change::Keep,
        seeds: false,
        may_change: false,
        withdraws_deltas: false,
        withdraws_finished: false,
    };

    /// The same start, from the last delta. Its full copy is then made from the directory.
    pub fn for_delta(self) -> Self {
        let change = if let Change::Install { .. } = self.change {
            self.change
        } else {
            Change::Install { discards_work: false }
        };
        Self { change, withdraws_deltas: false, withdraws_finished: true, ..self }
    }

    /// Whether the trainer is to resume from something else than the directory has now.
    pub fn replaces(&self) -> bool {
        self.seeds || matches!(self.change, Change::Install { .. } | Change::Abandon | Change::DropShares)
    }
}

/// Whether the run is to start from `--init-from` whatever the directory holds, which is then another run's.
pub fn is_fork(has_base: bool, head: &HeadFacts) -> bool {
    head.has_seed && !head.has_newest && !has_base && head.prefer != Some(Prefer::Local)
}

pub fn plan_start(local: &LocalFacts, head: &HeadFacts, start: StartKind) -> StartPlan {
    let is_fork = is_fork(local.has_base, head);
    let may_change = match start {
        StartKind::Push => false,
        StartKind::BeforeTrainer | StartKind::FirstInBoot => true,
        // These show that the trainer is not the one that ran here, or are the user's word for that.
        StartKind::Restart => {
            let is_told_to_restore =
                head.prefer == Some(Prefer::Bucket) && (!local.continues || local.is_rewound);
            head.is_at_barrier
                || local.is_blank
                || local.is_mixture
                || is_told_to_restore
                || is_fork && !local.was_attended
        }
    };
    // In a new directory of a new run, half a checkpoint is more likely the user's, or a trainer's that did not wait.
    let tidies = head.has_newest
        || local.was_interrupted
        || local.resumes_blindly && start == StartKind::BeforeTrainer;
    let change = match choose(local, head, start == StartKind::Push, may_change) {
        Change::Keep if may_change && tidies => Change::Tidy,
        change => change,
    };
    let is_empty = local.checkpoint == Local::Nothing && !local.has_named_checkpoint;
    let starts_over = is_fork || is_empty || local.is_mixture || change == Change::Abandon;
    let keeps_work =
        matches!(change, Change::Keep | Change::Tidy) && matches!(local.checkpoint, Local::Work { .. });
    let mut plan = StartPlan {
        change,
        seeds: head.has_seed && may_change && !head.has_newest && starts_over,
        may_change,
        withdraws_deltas: may_change && !keeps_work,
        withdraws_finished: start == StartKind::BeforeTrainer || may_change && head.finished,
    };
    plan.withdraws_finished |= plan.replaces();
    plan
}

fn choose(local: &LocalFacts, head: &HeadFacts, is_push: bool, may_change: bool) -> Change {
    let is_work = matches!(local.checkpoint, Local::Work { .. } | Local::Behind);
    let prefers_local = head.prefer == Some(Prefer::Local);
    let take_bucket = |why| match (may_change, head.has_newest) {
        (true, true) => Change::Install { discards_work: is_work },
        (true, false) => Change::Abandon,
        (false, _) => Change::Ask(why),
    };
    match local.checkpoint {
        _ if head.is_at_barrier && head.has_newest => Change::Install { discards_work: true },
        _ if head.is_at_barrier => Change::DropShares,
        _ if local.is_mixture && head.has_newest => take_bucket("a restore into the directory was cut off"),
        Local::Nothing if is_push => Change::Keep,
        Local::Newest => Change::Keep,
        Local::PartOfNewest if !may_change => Change::Keep,
        Local::Behind if prefers_local && !local.continues && !local.is_rewound && !is_push => Change::Ask(
            "the directory's is the lower step, which only `ckpt-sync rollback` or `ckpt-sync reset` lets it continue from",
        ),
        found if prefers_local && found != Local::Nothing && (is_work || local.is_rewound || !may_change) => {
            Change::Keep
        }
        _ if local.is_rewound => take_bucket("a rollback or a reset has abandoned the directory's"),
        Local::Work { was_seen_complete: false } if local.was_interrupted && may_change => {
            take_bucket("a save may have been cut off")
        }
        _ if !head.has_newest => Change::Keep,
        Local::Work { .. } if local.continues => Change::Keep,
        // Whoever pushes a directory of no known descent means to add it.
        _ if is_work && is_push && !local.has_base && head.prefer.is_none() => Change::Keep,
        _ if is_work && !local.continues && head.prefer != Some(Prefer::Bucket) => {
            Change::Ask("both have advanced")
        }
        _ if !may_change && (local.continues || is_push && head.is_named && !is_work) => Change::Keep,
        _ => take_bucket("another publisher has advanced the bucket meanwhile"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORK: Local = Local::Work { was_seen_complete: true };
    const RESTORE: Change = Change::Install { discards_work: false };
    const DISCARD: Change = Change::Install { discards_work: true };

    fn after_reboot(checkpoint: Local) -> LocalFacts {
        LocalFacts {
            checkpoint,
            has_base: true,
            continues: true,
            was_interrupted: true,
            ..LocalFacts::default()
        }
    }

    fn head() -> HeadFacts {
        HeadFacts { has_newest: true, is_named: true, ..HeadFacts::default() }
    }

    fn change(local: LocalFacts, head: HeadFacts) -> Change {
        plan_start(&local, &head, StartKind::FirstInBoot).change
    }

    #[test]
    fn a_directory_that_lacks_the_newest_commit_is_restored() {
        for local in [Local::Nothing, Local::PartOfNewest, Local::Published] {
            assert_eq!(
                change(LocalFacts { continues: false, ..after_reboot(local) }, head()),
                RESTORE,
                "{local:?}"
            );
        }
        assert_eq!(change(LocalFacts { is_mixture: true, ..after_reboot(WORK) }, head()), DISCARD);
    }

    #[test]
    fn work_that_continues_head_is_published_unless_a_crash_may_have_torn_it() {
        assert_eq!(change(after_reboot(WORK), head()), Change::Tidy);
        let unseen = after_reboot(Local::Work { was_seen_complete: false });
        assert_eq!(change(unseen, head()), DISCARD);
        assert_eq!(change(LocalFacts { was_interrupted: false, ..unseen }, head()), Change::Tidy);
    }

    #[test]
    fn when_both_sides_have_advanced_the_user_chooses() {
        let diverged = LocalFacts { continues: false, ..after_reboot(WORK) };
        assert!(matches!(change(diverged, head()), Change::Ask(_)));
        assert_eq!(change(diverged, HeadFacts { prefer: Some(Prefer::Local), ..head() }), Change::Tidy);
        assert_eq!(change(diverged, HeadFacts { prefer: Some(Prefer::Bucket), ..head() }), DISCARD);
    }

    #[test]
    fn after_a_rollback_or_a_reset_the_bucket_wins() {
        let rewound = LocalFacts { continues: false, is_rewound: true, ..after_reboot(Local::Published) };
        assert_eq!(change(rewound, head()), RESTORE);
        assert_eq!(change(rewound, HeadFacts::default()), Change::Abandon);
    }

    #[test]
    fn at_a_barrier_no_node_keeps_work_of_its_own() {
        let barrier = HeadFacts { is_at_barrier: true, prefer: Some(Prefer::Local), ..head() };
        assert_eq!(change(after_reboot(WORK), barrier), DISCARD);
        assert_eq!(
            change(after_reboot(WORK), HeadFacts { has_newest: false, ..barrier }),
            Change::DropShares
        );
    }

    #[test]
    fn nothing_is_changed_beside_a_trainer_that_may_be_running() {
        let locals =
            [Local::Nothing, Local::Newest, Local::PartOfNewest, Local::Published, Local::Behind, WORK];
        for (checkpoint, bits) in locals.into_iter().flat_map(|local| (0..128).map(move |bits| (local, bits)))
        {
            let [has_newest, has_base, continues, is_rewound, is_mixture, prefers, has_seed] =
                [1, 2, 4, 8, 16, 32, 64].map(|bit| bits & bit != 0);
            let local = LocalFacts {
                has_base,
                continues,
                is_rewound,
                is_mixture,
                was_attended: true,
                ..after_reboot(checkpoint)
            };
            let head =
                HeadFacts { has_newest, has_seed, prefer: prefers.then_some(Prefer::Bucket), ..head() };
            let restart = (!is_mixture && !prefers).then_some(StartKind::Restart);
            for start in restart.into_iter().chain([StartKind::Push]) {
                let plan = plan_start(&local, &head, start);
                assert!(matches!(plan.change, Change::Keep | Change::Ask(_)), "{local:?} {head:?}");
                assert_eq!(StartPlan { change: Change::Keep, ..plan }, StartPlan::KEEP);
            }
        }
        assert_eq!(plan_start(&after_reboot(Local::Nothing), &head(), StartKind::Restart), StartPlan::KEEP);
    }
}
