//! What the files of a save show about it, before its circumstances are weighed.

use crate::model::evidence::Evidence;

pub const FIRST_SAVE: &str = "nothing shows yet that the trainer has ended this save";

/// What a save's own files and those before it show, the least doubtful first. Each text says why it is not confirmed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    Confirmed(Evidence),
    /// There is no evidence either way.
    Open(String),
    /// It lacks only files that used to come first, and that may have been set-up.
    Unusual(String),
    /// Its evidence is still to come, as where it may be a known trainer's save that has no signal yet.
    AwaitsSignal(String),
    /// It lacks something that the saves before it had.
    Gap(String),
    Contradicted(String),
}

impl Finding {
    fn rank(&self) -> u8 {
        match self {
            Self::Confirmed(_) => 0,
            Self::Open(_) => 1,
            Self::Unusual(_) => 2,
            Self::AwaitsSignal(_) => 3,
            Self::Gap(_) => 4,
            Self::Contradicted(_) => 5,
        }
    }

    /// The more doubtful of the two.
    pub fn and(self, other: Self) -> Self {
        if other.rank() > self.rank() { other } else { self }
    }

    pub fn is_confirmed(&self) -> bool {
        matches!(self, Self::Confirmed(_))
    }
}
