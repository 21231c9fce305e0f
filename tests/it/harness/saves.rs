//! Saves in the shape of Hugging Face's and Lightning's.

use std::time::SystemTime;

use serde_json::json;

use super::Dir;
use super::weights::{suited_to, torch_with};

pub const HUGGING_FACE: [&str; 4] = ["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state_0.pth"];

pub fn save(dir: &Dir, step: u64, best: Option<u64>) {
    for name in HUGGING_FACE {
        dir.write(&format!("checkpoint-{step}/{name}"), suited_to(name, step));
    }
    let best = best.map(|best| format!("/old/out/checkpoint-{best}"));
    dir.write(
        &format!("checkpoint-{step}/trainer_state.json"),
        json!({ "best_model_checkpoint": best }).to_string(),
    );
}

pub fn lightning(step: u64) -> Vec<u8> {
    let fields = [
        ("pytorch-lightning_version", "2.6"),
        ("optimizer_states", ""),
        ("last_model_path", "/run/last.ckpt"),
    ];
    torch_with(step, &fields, 2)
}

pub fn mtime(dir: &Dir, path: &str) -> SystemTime {
    dir.path(path).metadata().unwrap().modified().unwrap()
}
