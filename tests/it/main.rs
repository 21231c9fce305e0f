//! Every test that runs the binary, in one executable so that it is linked once. Those marked
//! `#[ignore]` need MinIO, Coach or the AWS CLI on PATH, and fail without them.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod coach;
mod command;
mod configuration;
mod detection;
mod failures;
mod foreign;
mod harness;
mod main_job;
mod round_trip;
