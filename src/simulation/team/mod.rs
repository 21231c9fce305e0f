//! The same faults against a job of several nodes. Every commit must be a save that all its nodes completed in
//! one generation, and every node must resume from the commit that was newest when its generation began.

mod job;
mod node;
mod scale;
mod schedule;

/// Beside those of a single node.
const EVENTS: &[&str] = &[
    "generation",
    "node replaced",
    "new pod beside the old",
    "sidecar restarted alone",
    "trainer killed alone",
    "saved again",
    "share restored",
    "lead moved",
    "delta of several nodes",
];

#[test]
fn no_commit_is_partial_or_mixed_in_any_schedule() {
    super::run_all(schedule::run, 100, &[super::world::EVENTS, EVENTS].concat());
}
