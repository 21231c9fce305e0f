//! Every test that runs the binary, in one executable so that it is linked once. Those marked
//! `#[ignore]` need MinIO, Coach, the AWS CLI or real trainers, and fail without them.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod bad_disk;
mod bad_store;
mod coach;
mod command;
mod configuration;
mod deepracer;
mod delta_rewrites;
mod deltas;
mod detection;
mod exec;
mod failures;
mod fast_trainer;
mod foreign;
mod handshakes;
mod harness;
mod hostile;
mod kills;
mod kubernetes;
mod lease;
mod main_job;
mod migrations;
mod multi_node;
mod multi_node_starts;
mod observing;
mod old_data;
mod policies;
mod populations;
mod real_nodes;
mod real_trainers;
mod recognition;
mod replays;
mod restore;
mod retention;
mod reuse;
mod round_trip;
mod serving;
mod side_files;
mod snapshots;
mod supervision;
mod systemd;
mod trainer_rules;
mod traps;
