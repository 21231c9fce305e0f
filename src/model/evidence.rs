//! What shows that a save is whole. Only a save with such evidence is called safe, or takes the place of one that has it.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    Signal,
    Precedent,
    Succession,
    CleanEnd,
    LongRest,
    /// The user has rolled back to it.
    Chosen,
    /// The commit is of a release that recorded none, and counts as confirmed.
    #[default]
    Unrecorded,
    /// The text says what is missing.
    Lacking(String),
}

impl Evidence {
    pub fn confirms(&self) -> bool {
        self.doubt().is_none()
    }

    pub fn doubt(&self) -> Option<&str> {
        if let Self::Lacking(why) = self { Some(why) } else { None }
    }

    /// One word, for scripts and tables.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Signal => "signal",
            Self::Precedent => "precedent",
            Self::Succession => "succession",
            Self::CleanEnd => "clean_end",
            Self::LongRest => "long_rest",
            Self::Chosen => "chosen",
            Self::Unrecorded => "unrecorded",
            Self::Lacking(_) => "none",
        }
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Signal => "confirmed: the trainer marked it as done",
            Self::Precedent => "confirmed: it has all that the saves before it had",
            Self::Succession => "confirmed: the trainer went on to its next save",
            Self::CleanEnd => "confirmed: the run ended well, or it was pushed or flushed",
            Self::LongRest => "confirmed: the trainer ran on for minutes without touching it",
            Self::Chosen => "confirmed: it was chosen by a rollback",
            Self::Unrecorded => "confirmed: an earlier release committed it",
            Self::Lacking(why) => return write!(f, "UNCONFIRMED: {why}"),
        })
    }
}
