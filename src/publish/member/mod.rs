//! A node of a job that does not lead. It holds no lease, and sends its share of each checkpoint that the leader calls.

pub mod answers;
mod delivery;
mod flushes;
mod held_share;
mod last_call;
mod own_files;
mod own_upload;
mod shards;
