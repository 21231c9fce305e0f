//! What a starting publisher does about its directory. A pure function: work that continues head is
//! published, a directory with none is restored, and where a guess could lose work the user is asked.

use super::Mode;
use crate::config::Prefer;

/// The checkpoint that the directory's state file names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Local {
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

#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub mode: Mode,
    pub prefer: Option<Prefer>,
    /// No trainer can be running in the directory.
    pub may_change: bool,
    pub has_newest: bool,
    /// The newest commit has a step.
    pub is_named: bool,
    pub local: Local,
    /// The directory is known to descend from some commit.
    pub has_base: bool,
    /// It descends from the newest.
    pub continues: bool,
    /// A rollback or a reset has abandoned what it descends from.
    pub is_rewound: bool,
    pub was_interrupted: bool,
    /// An install was cut off in it.
    pub is_mixture: bool,
    /// The trainer resumes from the highest checkpoint, whole or not, and a whole one is here.
    pub resumes_blindly: bool,
}

impl Situation {
    /// Whether half-written checkpoints are moved aside even if nothing is restored. In a new directory
    /// of a new run they are more likely the user's, or a trainer's that did not wait for us.
    pub fn tidies(&self) -> bool {
        self.may_change
            && (self.has_newest
                || self.was_interrupted
                || self.resumes_blindly && self.mode == Mode::Supervisor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Continue,
    Install {
        discards_work: bool,
    },
    /// Move every checkpoint aside, and start from nothing.
    Abandon,
    Ask(&'static str),
}

pub fn decide(s: &Situation) -> Action {
    let is_work = matches!(s.local, Local::Work { .. } | Local::Behind);
    let take_bucket = |why| match (s.may_change, s.has_newest) {
        (true, true) => Action::Install { discards_work: is_work },
        (true, false) => Action::Abandon,
        (false, _) => Action::Ask(why),
    };
    match s.local {
        _ if s.is_mixture && s.has_newest => take_bucket("a restore into the directory was cut off"),
        Local::Nothing if s.mode == Mode::Once => Action::Continue,
        Local::Newest => Action::Continue,
        Local::PartOfNewest if !s.may_change => Action::Continue,
        Local::Behind
            if s.prefer == Some(Prefer::Local) && !s.continues && !s.is_rewound && s.mode != Mode::Once =>
        {
            Action::Ask(
                "the directory's is the lower step, which only `ckpt-sync rollback` or `ckpt-sync reset` lets it continue from",
            )
        }
        _ if s.prefer == Some(Prefer::Local)
            && s.local != Local::Nothing
            && (is_work || s.is_rewound || !s.may_change) =>
        {
            Action::Continue
        }
        _ if s.is_rewound => take_bucket("a rollback or a reset has abandoned the directory's"),
        Local::Work { was_seen_complete: false } if s.was_interrupted && s.may_change => {
            take_bucket("a save may have been cut off")
        }
        _ if !s.has_newest => Action::Continue,
        Local::Work { .. } if s.continues => Action::Continue,
        // Whoever pushes a directory of no known descent means to add it.
        Local::Work { .. } | Local::Behind if s.mode == Mode::Once && !s.has_base && s.prefer.is_none() => {
            Action::Continue
        }
        Local::Work { .. } | Local::Behind if !s.continues && s.prefer != Some(Prefer::Bucket) => {
            Action::Ask("both have advanced")
        }
        _ if !s.may_change && (s.continues || s.mode == Mode::Once && s.is_named && !is_work) => {
            Action::Continue
        }
        _ => take_bucket("another publisher has advanced the bucket meanwhile"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORK: Local = Local::Work { was_seen_complete: true };
    const RESTORE: Action = Action::Install { discards_work: false };
    const DISCARD: Action = Action::Install { discards_work: true };
    const REBOOT: Situation = Situation {
        mode: Mode::Sidecar,
        prefer: None,
        may_change: true,
        has_newest: true,
        is_named: true,
        local: Local::Newest,
        has_base: true,
        continues: true,
        is_rewound: false,
        was_interrupted: true,
        is_mixture: false,
        resumes_blindly: false,
    };

    #[test]
    fn a_directory_that_lacks_the_newest_commit_is_restored() {
        for local in [Local::Nothing, Local::PartOfNewest, Local::Published] {
            assert_eq!(decide(&Situation { local, continues: false, ..REBOOT }), RESTORE, "{local:?}");
        }
        assert_eq!(decide(&Situation { local: WORK, is_mixture: true, ..REBOOT }), DISCARD);
    }

    #[test]
    fn work_that_continues_head_is_published_unless_a_crash_may_have_torn_it() {
        assert_eq!(decide(&Situation { local: WORK, ..REBOOT }), Action::Continue);
        let unseen = Situation { local: Local::Work { was_seen_complete: false }, ..REBOOT };
        assert_eq!(decide(&unseen), DISCARD);
        assert_eq!(decide(&Situation { was_interrupted: false, ..unseen }), Action::Continue);
    }

    #[test]
    fn when_both_sides_have_advanced_the_user_chooses() {
        let diverged = Situation { local: WORK, continues: false, ..REBOOT };
        assert!(matches!(decide(&diverged), Action::Ask(_)));
        assert_eq!(decide(&Situation { prefer: Some(Prefer::Local), ..diverged }), Action::Continue);
        assert_eq!(decide(&Situation { prefer: Some(Prefer::Bucket), ..diverged }), DISCARD);
    }

    #[test]
    fn after_a_rollback_or_a_reset_the_bucket_wins() {
        let rewound = Situation { local: Local::Published, continues: false, is_rewound: true, ..REBOOT };
        assert_eq!(decide(&rewound), RESTORE);
        assert_eq!(decide(&Situation { has_newest: false, ..rewound }), Action::Abandon);
    }

    #[test]
    fn nothing_is_changed_beside_a_trainer_that_may_be_running() {
        let locals =
            [Local::Nothing, Local::Newest, Local::PartOfNewest, Local::Published, Local::Behind, WORK];
        for (local, bits) in locals.into_iter().flat_map(|local| (0..64).map(move |bits| (local, bits))) {
            let [has_newest, has_base, continues, is_rewound, is_mixture, prefers] =
                [1, 2, 4, 8, 16, 32].map(|bit| bits & bit != 0);
            let prefer = prefers.then_some(Prefer::Bucket);
            let situation = Situation {
                may_change: false,
                local,
                has_newest,
                has_base,
                continues,
                is_rewound,
                is_mixture,
                prefer,
                ..REBOOT
            };
            assert!(matches!(decide(&situation), Action::Continue | Action::Ask(_)), "{situation:?}");
        }
        assert_eq!(
            decide(&Situation { may_change: false, local: Local::Nothing, ..REBOOT }),
            Action::Continue
        );
    }
}
