//! The checkpoints of a policy that RL moves a little at each step. A reader can tell which step a folder has, and whether it has all of it.

use std::path::Path;

use super::weights::{noise, nudge, tensors};
use super::{Dir, Site};

pub const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
const CONFIG: &str = "config.json";
/// Large enough to be patched.
pub const SMALL: usize = 128 * 1024;

/// `size` is that of one shard's values.
pub fn shard(index: usize, step: u64, size: usize) -> Vec<u8> {
    tensors("", &(0..step).fold(noise(index as u64, size), |values, step| nudge(&values, step, 1)))
}

/// In the order of writing.
fn files(step: u64, size: usize) -> Vec<(&'static str, Vec<u8>)> {
    vec![
        (CONFIG, format!("[{step}, {size}]").into()),
        (SHARDS[0], shard(0, step, size)),
        (SHARDS[1], shard(1, step, size)),
        ("trainer_state.json", format!(r#"{{"global_step": {step}}}"#).into()),
    ]
}

pub fn save_as(dir: &Dir, name: &str, step: u64, size: usize) {
    files(step, size).into_iter().for_each(|(file, bytes)| dir.write(&format!("{name}/{file}"), bytes));
}

pub fn save(dir: &Dir, step: u64) {
    save_as(dir, &format!("checkpoint-{step}"), step, SMALL);
}

/// The step whose files the folder has, all of them and byte for byte.
pub fn step_in(folder: &Path) -> Option<u64> {
    let folder = Dir(folder.into());
    let (step, size) = serde_json::from_slice(&folder.read(CONFIG)?).ok()?;
    files(step, size).into_iter().all(|(file, bytes)| folder.read(file) == Some(bytes)).then_some(step)
}

impl Site {
    /// Saves each of the steps in `trainer`, and pushes it.
    pub fn push_models(&self, steps: impl IntoIterator<Item = u64>) {
        for step in steps {
            save(&self.dir("trainer"), step);
            self.run("push trainer URL");
        }
    }

    /// Until the link `current` in that directory leads to the step.
    #[track_caller]
    pub fn await_model(&self, dir: &str, step: u64) {
        let link = self.dir(dir).path("current");
        super::eventually(&format!("{dir} has step {step}"), || step_in(&link) == Some(step));
    }
}
