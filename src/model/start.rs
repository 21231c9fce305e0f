//! What a starting publisher may assume of the trainer in its directory.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartKind {
    /// `push`, which changes nothing in the directory and waits for nobody.
    Push,
    /// We or `exec` start the trainer once we are ready, so none is running.
    BeforeTrainer,
    /// A sidecar's first start in this boot and pod. A trainer is meant to wait for it, and may not have.
    FirstInBoot,
    /// A sidecar that has restarted beside its trainer, which may be running.
    Restart,
}
