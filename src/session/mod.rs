//! One sync from its start to its end. The daemon, `push`, `pull` and the simulation all run it.

mod open;

pub use open::open;
#[cfg(test)]
pub use open::open_on;
