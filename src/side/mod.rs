//! Files that are in no checkpoint: side files, handshakes and inputs. Each travels by itself under its
//! plain key, with no lock and no commit, and none ever takes a path that a checkpoint may have.

pub mod announce;
mod candidates;
mod capture;
mod claims;
pub mod handshake;
mod inbox;
pub mod inputs;
mod logs;
mod outbox;
mod receive;
mod rounds;
mod send;
mod start;

pub use capture::{Capture, CaptureRules, capture, judge_closed};
pub use inbox::{Brought, Inbox, OnConflict};
pub use outbox::{DirectoryWatch, has_unsent};
pub use rounds::{MARKER_PATIENCE, Rounds, Ticket};
pub use start::{send_alone, start_uploads};
