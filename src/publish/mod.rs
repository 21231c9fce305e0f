//! Publishes a directory: `start` it from the bucket, `find` each complete checkpoint, `send` its files, and commit it
//! as the `lead` node or add to it as a `member`.

mod alarm;
mod delta;
mod find;
mod flush;
mod handle;
mod job;
mod lead;
mod leader_link;
mod member;
pub mod phase;
mod publisher;
mod role;
mod send;
mod setup;
mod side_files_only;
mod start;
mod trainer;

pub use alarm::Alarm;
pub use find::explain::{explain, holds_anything, holds_unsent_checkpoint, side_files};
pub use flush::{Flush, Flushed};
pub use handle::Handle;
pub use publisher::Publisher;
pub use setup::Setup;
pub use trainer::{Ending, Trainer, TrainerState};
