//! What the program takes from the machine that no seed decides. The simulation puts its own `Host` in its place, and
//! otherwise runs the same code as the binary.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::Notify;

use crate::error::Result;

/// The default methods are those of a real machine.
pub trait Host {
    fn random_bytes(&self) -> [u8; 16] {
        uuid::Uuid::new_v4().into_bytes()
    }

    /// Whether files are stamped by the clock that we sleep by, so that a file's age can stand for a wait.
    fn stamps_files_by_our_clock(&self) -> bool {
        true
    }

    /// What stands for file events where the kernel's are not used.
    fn file_events(&self) -> Arc<Notify> {
        Arc::default()
    }

    /// Follows each rename or deletion in a synced directory.
    fn after_change(&self, _dir: &Path) -> Result<()> {
        Ok(())
    }
}

struct RealHost;

impl Host for RealHost {}

thread_local! {
    pub static HOST: RefCell<Rc<dyn Host>> = RefCell::new(Rc::new(RealHost));
}

pub fn current() -> Rc<dyn Host> {
    HOST.with_borrow(Rc::clone)
}
