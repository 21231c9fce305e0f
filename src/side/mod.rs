//! Files that are in no checkpoint: side files, handshakes and inputs. Each travels by itself under its
//! plain key, with no lock and no commit, and none ever takes a path that a checkpoint may have.

mod capture;
mod claims;
pub mod handshake;
mod inbox;
pub mod inputs;
mod outbox;
mod receive;
mod rounds;
mod send;

pub use inbox::{Brought, Inbox, Manner};
pub use inputs::persist;
pub use outbox::{Offer, Outbox, has_unsent};
pub use rounds::{MARKER_PATIENCE, Rounds, Ticket};
