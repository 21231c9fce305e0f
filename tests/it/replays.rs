//! Each trainer's order of writes, one step at a time, with every file first half and then whole. After each
//! step a sidecar starts beside the trainer and makes its last upload, and the newest commit must be one whole save.

use std::collections::BTreeMap;
use std::fs;

use crate::harness::weights::suited_to;
use crate::harness::{Dir, Site};

/// A save is a list of words. `PATH` writes a file, `PATH:=TEXT` one with that text, `-PATH` deletes and
/// `A>B` renames. `{n}` is the step, and `{before}` that of the save before.
struct Replay {
    layout: &'static str,
    save: &'static str,
    flags: &'static str,
    /// How many saves come before the one in which late files can be known to be late.
    lessons: u64,
    /// A part of its first save is all that another trainer writes, and so is committed as unconfirmed.
    has_lookalike: bool,
}

const PLAIN: Replay = Replay { layout: "", save: "", flags: "", lessons: 0, has_lookalike: false };

type Files = BTreeMap<String, Vec<u8>>;

fn files(dir: &Dir) -> Files {
    let names = dir.names().into_iter().filter(|name| dir.path(name).is_file());
    names.map(|name| (name.clone(), dir.read(&name).unwrap())).collect()
}

impl Replay {
    fn words(&self, step: u64) -> Vec<String> {
        let save = self.save.replace("{n}", &step.to_string()).replace("{before}", &(step - 10).to_string());
        save.split_whitespace().map(String::from).collect()
    }

    fn run(self) {
        let site = Site::directory();
        let (trainer, mut saves) = (site.dir("trainer"), Vec::<Files>::new());
        // Its first start is before the trainer's, so that later ones change nothing in the directory.
        site.start("publish trainer URL").ready().terminate();
        for step in [10, 20, 30] {
            let alone = site.dir(&format!("alone-{step}"));
            self.words(step).iter().for_each(|word| apply(&alone, word, step, &mut || {}));
            saves.push(files(&alone));
            for word in self.words(step) {
                apply(&trainer, &word, step, &mut || {
                    if step / 10 > self.lessons {
                        self.publish(&site, &saves, &word);
                    }
                });
            }
            assert_eq!(self.publish(&site, &saves, "the end"), Some(step), "{}", self.layout);
            assert_eq!(site.listed("layout")[0], self.layout);
        }
        for (path, bytes) in saves.last().unwrap() {
            assert_eq!(site.get(path).as_ref(), Some(bytes), "the plain key {path}");
        }
    }

    /// Returns the step of the newest commit.
    fn publish(&self, site: &Site, saves: &[Files], after: &str) -> Option<u64> {
        site.start(&format!("publish trainer URL --settle 0s {}", self.flags)).ready().terminate();
        let newest = site.run("status URL --json").json()["newest"].take();
        if newest.is_null() || self.has_lookalike && newest["confirmed"] == false && saves.len() == 1 {
            return None;
        }
        let pulled = files(&site.pulled());
        let index =
            saves.iter().rposition(|save| save.iter().all(|(path, bytes)| pulled.get(path) == Some(bytes)));
        let index = index
            .unwrap_or_else(|| panic!("{}: after {after}, a commit of {:?}", self.layout, pulled.keys()));
        Some(10 + 10 * index as u64)
    }
}

fn apply(dir: &Dir, word: &str, step: u64, look: &mut dyn FnMut()) {
    if let Some(path) = word.strip_prefix('-').map(|path| dir.path(path)) {
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    } else if let Some((from, to)) = word.split_once('>') {
        fs::rename(dir.path(from), dir.path(to)).unwrap();
    } else if let Some((path, text)) = word.split_once(":=") {
        dir.write(path, "");
        look();
        dir.write(path, text);
    } else {
        let bytes = suited_to(word, step);
        // A file of a format that we do not know is told from its first half only by its open writer.
        dir.write(word, &bytes[..bytes.len() / 2]);
        let writer = fs::File::options().append(true).open(dir.path(word)).unwrap();
        look();
        drop(writer);
        dir.write(word, bytes);
    }
    look();
}

#[test]
fn deepspeed() {
    let save = "global_step{n}/mp_rank_00_model_states.pt global_step{n}/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt \
                global_step{n}/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt latest.tmp.7:=global_step{n} latest.tmp.7>latest";
    Replay { layout: "deepspeed", save, ..PLAIN }.run();
}

#[test]
fn deepspeed_that_moves_its_pointer_before_the_other_ranks_are_done() {
    let save = "tag{n}/mp_rank_00_model_states.pt tag{n}/zero_pp_rank_0_mp_rank_00_optim_states.pt latest:=tag{n} \
                tag{n}/zero_pp_rank_1_mp_rank_00_optim_states.pt";
    Replay { layout: "deepspeed", save, flags: "--ranks 2", ..PLAIN }.run();
}

#[test]
fn megatron() {
    let save = "iter_00000{n}/__0_0.distcp iter_00000{n}/common.pt iter_00000{n}/.metadata iter_00000{n}/metadata.json \
                latest_checkpointed_iteration.txt:={n} -iter_00000{before}";
    Replay { layout: "megatron", save, ..PLAIN }.run();
}

#[test]
fn megatron_with_a_folder_for_each_rank_and_a_tokenizer_after_the_pointer() {
    let save = "iter_00000{n}/mp_rank_00/model_optim_rng.pt iter_00000{n}/mp_rank_01/model_optim_rng.pt \
                latest_checkpointed_iteration.txt:={n} iter_00000{n}/tokenizer/vocab.json";
    Replay { layout: "megatron", save, lessons: 1, ..PLAIN }.run();
}

#[test]
fn verl_that_guts_the_checkpoint_that_its_pointer_still_names() {
    let save = "global_step_{n}/actor/model_world_size_2_rank_0.pt global_step_{n}/actor/optim_world_size_2_rank_0.pt \
                global_step_{n}/actor/model_world_size_2_rank_1.pt global_step_{n}/actor/optim_world_size_2_rank_1.pt \
                -global_step_{before}/actor global_step_{n}/data.pt latest_checkpointed_iteration.txt:={n}";
    Replay { layout: "verl", save, ..PLAIN }.run();
}

#[test]
fn verl_sft() {
    let save = "global_step_{n}/model_world_size_1_rank_0.pt global_step_{n}/optim_world_size_1_rank_0.pt \
                global_step_{n}/extra_state_world_size_1_rank_0.pt global_step_{n}/data_0.pt latest_checkpointed_iteration.txt:={n}";
    Replay { layout: "verl-sft", save, ..PLAIN }.run();
}

#[test]
fn megatron_bridge() {
    let save = "iter_00000{n}/__0_0.distcp iter_00000{n}/.metadata iter_00000{n}/train_state.pt iter_00000{n}/run_config.yaml \
                latest_train_state.pt latest_checkpointed_iteration.txt:={n}";
    Replay { layout: "megatron", save, has_lookalike: true, ..PLAIN }.run();
}

#[test]
fn nemo_rl() {
    let save = "tmp_step_{n}/training_info.json tmp_step_{n}/policy/weights/__0_0.distcp tmp_step_{n}/policy/weights/.metadata \
                tmp_step_{n}/train_dataloader.pt tmp_step_{n}>step_{n}";
    Replay { layout: "nemo-rl", save, ..PLAIN }.run();
}

#[test]
fn nemo_automodel() {
    let save = "epoch_0_step_{n}/.incomplete:=x epoch_0_step_{n}/step_scheduler.pt epoch_0_step_{n}/model/shard.safetensors \
                epoch_0_step_{n}/optim/__0_0.distcp epoch_0_step_{n}/optim/.metadata epoch_0_step_{n}/config.yaml \
                -epoch_0_step_{n}/.incomplete";
    Replay { layout: "nemo-automodel", save, ..PLAIN }.run();
}

#[test]
fn distributed_checkpoint_without_collectives() {
    let save = "step-{n}/__0_0.distcp step-{n}/__1_0.distcp step-{n}/__0.metadata step-{n}/__1.metadata";
    Replay { layout: "dcp", save, flags: "--ranks 2", ..PLAIN }.run();
}

#[test]
fn torchtitan() {
    let save =
        "checkpoint/step-{n}/__0_0.distcp checkpoint/step-{n}/__1_0.distcp checkpoint/step-{n}/.metadata";
    Replay { layout: "dcp", save, ..PLAIN }.run();
}

#[test]
fn nemo_with_folders() {
    let save = "m--val_loss=0.{n}-step={n}-last-unfinished:= m--val_loss=0.{n}-step={n}-last/weights/__0_0.distcp \
                m--val_loss=0.{n}-step={n}-last/weights/.metadata m--val_loss=0.{n}-step={n}-last/context/io.json \
                -m--val_loss=0.{n}-step={n}-last-unfinished m--val_loss=0.{before}-step={before}-last-unfinished:= \
                -m--val_loss=0.{before}-step={before}-last/weights -m--val_loss=0.{before}-step={before}-last \
                -m--val_loss=0.{before}-step={before}-last-unfinished";
    Replay { layout: "nemo", save, ..PLAIN }.run();
}

#[test]
fn nemo_with_files_that_share_a_marker() {
    let save = "m--step={n}-last-unfinished:= m--step={n}-last.ckpt m--step={n}-last-EMA.ckpt -m--step={n}-last-unfinished \
                -m--step={before}-last.ckpt -m--step={before}-last-EMA.ckpt";
    Replay { layout: "nemo", save, ..PLAIN }.run();
}

#[test]
fn prime_rl_with_either_process_last() {
    let trainer_first = "checkpoints/step_{n}/trainer/dataloader/rank_0.pt checkpoints/step_{n}/trainer/__0_0.distcp \
                         checkpoints/step_{n}/trainer/.metadata checkpoints/step_{n}/orchestrator/progress.pt";
    let trainer_last = "checkpoints/step_{n}/orchestrator/progress.pt checkpoints/step_{n}/trainer/__0_0.distcp \
                        checkpoints/step_{n}/trainer/.metadata";
    for save in [trainer_first, trainer_last] {
        Replay { layout: "prime-rl", save, has_lookalike: true, ..PLAIN }.run();
    }
}

#[test]
fn prime_rl_broadcasts() {
    let save = "step_{n}/model-00001-of-00002.safetensors step_{n}/model-00002-of-00002.safetensors step_{n}/STABLE:=";
    Replay { layout: "prime-rl-broadcast", save, ..PLAIN }.run();
}

const TWO_RANKS: &str = "checkpoint-{n}/config.json checkpoint-{n}/model.safetensors checkpoint-{n}/optimizer.pt \
                         checkpoint-{n}/rng_state_0.pth checkpoint-{n}/trainer_state.json -checkpoint-{before} \
                         checkpoint-{n}/rng_state_1.pth";

#[test]
fn hugging_face_with_a_late_rank_that_is_configured() {
    Replay { layout: "huggingface", save: TWO_RANKS, flags: "--ranks 2", ..PLAIN }.run();
}

#[test]
fn hugging_face_with_a_late_rank_that_is_learned() {
    Replay { layout: "huggingface", save: TWO_RANKS, lessons: 1, ..PLAIN }.run();
}

#[test]
fn hugging_face_around_deepspeed_and_saved_on_a_signal() {
    let save = "checkpoint-{n}/checkpoint-is-incomplete.txt:= checkpoint-{n}/global_step{n}/mp_rank_00_model_states.pt \
                checkpoint-{n}/latest:=global_step{n} checkpoint-{n}/trainer_state.json checkpoint-{n}/late.pt \
                -checkpoint-{n}/checkpoint-is-incomplete.txt";
    Replay { layout: "huggingface", save, ..PLAIN }.run();
}

#[test]
fn accelerate_and_stable_baselines3_which_give_no_signal() {
    let accelerate = "-checkpoints/checkpoint_{before} checkpoints/checkpoint_{n}/model.safetensors \
                      checkpoints/checkpoint_{n}/random_states_0.pkl checkpoints/checkpoint_{n}/custom_checkpoint_0.pkl";
    Replay { layout: "accelerate", save: accelerate, lessons: 1, ..PLAIN }.run();
    let sb3 =
        "rl_model_{n}_steps.zip rl_model_replay_buffer_{n}_steps.pkl rl_model_vecnormalize_{n}_steps.pkl";
    Replay { layout: "sb3", save: sb3, lessons: 1, ..PLAIN }.run();
}

#[test]
fn a_users_own_description_of_each_mechanism() {
    for (flags, save) in [
        (r#"--layout {"checkpoint":"it{step}","marker":"DONE"}"#, "it{n}/a.pt it{n}/b.pt it{n}/DONE:="),
        (
            r#"--layout {"checkpoint":"it{step}","with":"it{step}.done","marker":"*.done"}"#,
            "it{n}/a.pt it{n}/b.pt it{n}.done:=",
        ),
        (r#"--layout {"checkpoint":"w_{step}.pt","pointer":"newest"}"#, "w_{n}.pt newest:=w_{n}.pt"),
        (
            r#"--layout {"checkpoint":"{step}","renamed_from":"{step}.part"}"#,
            "{n}.part/a.pt {n}.part/b.pt {n}.part>{n}",
        ),
        (
            r#"--layout {"checkpoint":"s{step}","unfinished":"{name}.busy"}"#,
            "s{n}.busy:= s{n}/a.pt s{n}/b.pt -s{n}.busy",
        ),
        (r#"--layout {"checkpoint":"m{step}.pt","with":"o{step}.pt","requires":"o*.pt"}"#, "m{n}.pt o{n}.pt"),
    ] {
        Replay { layout: "custom", save, flags, ..PLAIN }.run();
    }
}
