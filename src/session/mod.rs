//! One sync from its start to its end. The daemon, `push`, `pull` and the simulation all run it, and tell it what
//! happens around it through a `Lifecycle`. It knows nothing of signals, processes or sockets.

mod control;
mod drive;
mod following;
mod lifecycle;
mod once;
mod open;
mod publishing;
mod rebuild;
mod stalls;
mod tagging;
mod waiting;

pub use control::{Control, ExecArrival};
pub use drive::{Uploads, drive};
pub use following::follow;
pub use lifecycle::{Lifecycle, expiry};
pub use once::{Pulled, pull, push};
pub use open::open;
#[cfg(test)]
pub use open::open_on;
pub use publishing::publish;
pub use rebuild::{check_delta, store_delta_whole};
pub use tagging::{TagTarget, move_tag};
pub use waiting::keep_saying;
