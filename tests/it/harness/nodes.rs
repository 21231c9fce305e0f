//! A job of several nodes, each with a directory `nodeR`, whose saves the test writes itself.

use super::saves::HUGGING_FACE;
use super::weights::suited_to;
use super::{Dir, Process, Site, eventually};

impl Site {
    pub fn node(&self, rank: u32) -> Dir {
        self.dir(&format!("node{rank}"))
    }

    /// `rest` may end in a script after ` -- `.
    pub fn start_node(&self, rank: u32, nodes: u32, rest: &str) -> Process {
        self.start(&format!(
            "publish node{rank} URL --nodes {nodes} --node-rank {rank} --lease-ttl 2s {rest}"
        ))
    }

    /// Once all are ready.
    pub fn start_nodes<const N: usize>(&self, rest: &str) -> [Process; N] {
        std::array::from_fn(|rank| self.start_node(rank as u32, N as u32, rest)).map(Process::ready)
    }

    /// As Hugging Face's Trainer does: the model and the marker on node 0, and a file of its own on each node.
    pub fn save_share(&self, rank: u32, step: u64, version: u64) {
        self.save_rank_on(rank, rank, step, version);
    }

    /// Writes the files of the trainer's `rank` on a node that need not have the same number.
    pub fn save_rank_on(&self, node: u32, rank: u32, step: u64, version: u64) {
        let own = [format!("shard_{rank}.pt"), format!("rng_state_{rank}.pth")];
        let common = HUGGING_FACE[..3].iter().filter(|_| rank == 0).copied();
        let marker = (rank == 0).then_some("trainer_state.json");
        for file in common.chain(own.iter().map(String::as_str)).chain(marker) {
            self.node(node).write(&format!("checkpoint-{step}/{file}"), suited_to(file, version));
        }
    }

    pub fn save_shares(&self, nodes: u32, step: u64) {
        (0..nodes).for_each(|rank| self.save_share(rank, step, step));
    }

    #[track_caller]
    pub fn await_step(&self, step: u64) {
        eventually(&format!("step {step} is committed"), || {
            self.status()["step"] == step && !self.has(".lock")
        });
    }

    #[track_caller]
    pub fn await_missing(&self, ranks: &[u32]) {
        eventually(&format!("{ranks:?} are missing"), || {
            self.status()["nodes"]["missing"] == serde_json::json!(ranks)
        });
    }

    pub fn generation(&self) -> String {
        self.status()["nodes"]["generation"].as_str().unwrap().into()
    }
}

/// The version of each rank's shard that the directory holds of the step.
pub fn shards(dir: &Dir, step: u64, nodes: u32) -> Vec<Option<u64>> {
    let version = |rank| {
        let bytes = dir.read(&format!("checkpoint-{step}/shard_{rank}.pt"))?;
        Some((0..1000).find(|version| bytes == suited_to("shard.pt", *version)).unwrap())
    };
    (0..nodes).map(version).collect()
}
