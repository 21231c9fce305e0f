//! What the described layouts add to a commit, a restore and another program's prefix: markers, late files,
//! the best checkpoint and fixed names.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::harness::proxy::Fault;
use crate::harness::saves::{HUGGING_FACE, lightning, mtime, save};
use crate::harness::weights::{pickle, suited_to, torch, torch_with};
use crate::harness::{Dir, Process, Site, eventually};

fn top_names(dir: &Dir) -> Vec<String> {
    dir.names().into_iter().filter(|name| !name.contains('/')).collect()
}

#[test]
fn a_marker_reaches_its_key_last_and_is_deleted_first() {
    let site = Site::in_process();
    let trainer = site.dir("trainer");
    for step in [2, 4] {
        save(&trainer, step, None);
        site.run("push trainer URL --keep 1 --grace 0s");
    }
    let seen = site.proxy().take();
    let requests = |method: &str| {
        let keys = seen.iter().filter(|seen| seen.method == method).map(|seen| &seen.key);
        keys.filter(|key| key.contains("checkpoint-2/")).collect::<Vec<_>>()
    };
    let (puts, deletes) = (requests("PUT"), requests("DELETE"));
    assert_eq!((puts.len(), deletes.len()), (5, 5));
    assert!(
        puts[4].contains("trainer_state.json") && deletes[0].contains("trainer_state.json"),
        "{puts:?} {deletes:?}"
    );
}

#[test]
fn a_death_between_the_plain_copies_of_a_second_save_leaves_no_marker() {
    let site = Site::in_process();
    let trainer = site.dir("trainer");
    save(&trainer, 2, None);
    site.run("push trainer URL");
    for name in HUGGING_FACE {
        trainer.write(&format!("checkpoint-2/{name}"), suited_to(name, 3));
    }
    site.fails("push trainer URL", 14).said("was written after");
    trainer.write("checkpoint-2/trainer_state.json", r#"{"best_model_checkpoint":null}"#);
    site.proxy().spoil(Fault::Silence, |seen| seen.is("PUT", "checkpoint-2/optimizer.pt"));
    let push = site.start("push trainer URL");
    eventually("another file is copied", || site.get("checkpoint-2/scheduler.pt") == Some(torch(3)));
    drop(push);
    assert!(!site.has("checkpoint-2/trainer_state.json"));
    site.proxy().heal();
    site.run("push trainer URL");
    assert!(site.has("checkpoint-2/trainer_state.json"));
    assert_eq!(site.get("checkpoint-2/optimizer.pt"), Some(torch(3)));
}

#[test]
fn a_marker_larger_than_a_state_file_may_be_travels() {
    let site = Site::directory();
    let (trainer, state) = (site.dir("trainer"), json!({ "log_history": "x".repeat(5 << 20) }).to_string());
    save(&trainer, 2, None);
    trainer.write("checkpoint-2/trainer_state.json", &state);
    site.run("push trainer URL");
    assert_eq!(site.pulled().text("checkpoint-2/trainer_state.json"), state);
}

#[test]
fn the_launchers_rank_count_is_awaited_and_a_checkpoint_that_gains_files_is_committed_again() {
    let site = Site::directory();
    let (trainer, mut command) = (site.dir("trainer"), site.command("publish trainer URL --alarm-after 1ms"));
    command.env("WORLD_SIZE", "2");
    let publisher = Process::start(command).ready();
    save(&trainer, 2, None);
    publisher.await_log("1 of 2 ranks have written");
    assert!(site.listed("name").is_empty());
    for (late, files) in [("rng_state_1.pth", 6), ("adapter/extra.pt", 7)] {
        trainer.write(&format!("checkpoint-2/{late}"), torch(2));
        site.run("flush trainer");
        assert_eq!(site.listed("files"), [files]);
    }
    assert_eq!(site.pulled().names(), trainer.names());
    assert!(site.has("checkpoint-2/adapter/extra.pt") && site.has("checkpoint-2/trainer_state.json"));
}

#[test]
fn fewer_ranks_than_before_hold_back_one_checkpoint_and_no_more() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    let _publisher = site.start("publish trainer URL").ready();
    save(&trainer, 2, None);
    trainer.write("checkpoint-2/rng_state_1.pth", torch(2));
    site.run("flush trainer");
    save(&trainer, 4, None);
    site.fails("flush trainer", 14).said("set --ranks");
    save(&trainer, 6, None);
    site.run("flush trainer");
    assert_eq!(site.steps(), [6, 2]);
}

#[test]
fn the_best_outlives_pruning_and_comes_back_older_than_the_newest() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    for step in [2, 4, 6] {
        save(&trainer, step, Some(2));
    }
    // A clock that ran ahead on the old node.
    File::open(trainer.path("checkpoint-2"))
        .unwrap()
        .set_modified(SystemTime::now() - Duration::from_millis(1))
        .unwrap();
    site.run("push trainer URL --keep 1 --grace 0s");
    assert_eq!((site.steps(), &site.listed("kept")[1]), (vec![6, 2], &json!(["best"])));
    assert!(site.run("pull URL best --checkpoint best").out().ends_with("best/checkpoint-2\n"));

    let run = site.run("publish elsewhere URL -- echo $CKPT_SYNC_RESUME_FROM");
    assert!(run.said("keeps absolute paths").out().ends_with("elsewhere/checkpoint-6\n"));
    for dir in [site.dir("elsewhere"), site.pulled()] {
        assert_eq!(top_names(&dir), ["checkpoint-2", "checkpoint-6"]);
        assert!(
            mtime(&dir, "checkpoint-2") < mtime(&dir, "checkpoint-6")
                && mtime(&dir, "checkpoint-6") <= SystemTime::now()
        );
    }
    fs::remove_dir_all(&trainer.0).unwrap();
    assert!(!site.run("publish trainer URL -- true").log().contains("absolute"));
    for (step, is_marked) in [(2, false), (6, true)] {
        site.run(&format!("rollback URL checkpoint-{step}"));
        assert_eq!(site.has("checkpoint-6/trainer_state.json"), is_marked);
    }
}

#[test]
fn the_checkpoints_that_tensorflows_pointer_lists_come_back() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    (1..=3).for_each(|step| trainer.write_files(&format!("ckpt-{step}"), "first", 10));
    let listed = "all_model_checkpoint_paths: \"ckpt-2\"\nall_model_checkpoint_paths: \"ckpt-3\"\n";
    trainer.write("checkpoint", format!("model_checkpoint_path: \"ckpt-3\"\n{listed}"));
    site.run("push trainer URL");
    site.run("publish elsewhere URL -- test -f elsewhere/ckpt-2.index -a ! -f elsewhere/ckpt-1.index");
    assert_eq!(site.dir("elsewhere").read("checkpoint"), trainer.read("checkpoint"));
}

#[test]
fn a_half_written_folder_goes_aside_whole_even_if_it_is_empty_or_the_first() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    site.fails("publish trainer URL -- mkdir trainer/checkpoint-2; kill -9 $$", 137);
    site.run("publish trainer URL -- test ! -e trainer/checkpoint-2");
    save(&trainer, 2, None);
    trainer.write("checkpoint-4/.tmpAbCdEf", [0; 100]);
    trainer.write("logs_9/events.txt", "stays");
    let run = site.run("publish trainer URL -- echo $CKPT_SYNC_RESUME_FROM");
    assert!(run.out().ends_with("checkpoint-2\n"));
    assert_eq!(
        (top_names(&trainer), trainer.aside()),
        (vec!["checkpoint-2".into(), "logs_9".into()], vec![".tmpAbCdEf".into()])
    );
}

#[test]
fn a_trainer_that_starts_over_beside_its_old_checkpoint_raises_the_alarm() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    save(&trainer, 9000, None);
    site.run("push trainer URL");
    let publisher = site.start("publish trainer URL").ready();
    save(&trainer, 500, None);
    publisher.await_log("ckpt-sync rollback");
    assert_eq!(site.status()["newest"]["step"], 9000);
}

#[test]
fn last_ckpt_has_one_plain_key_and_five_versions_and_an_unchanged_best_goes_up_once() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    let best = torch_with(1, &[("pytorch-lightning_version", "2.6"), ("padding", &"x".repeat(2000))], 2);
    trainer.write("best.ckpt", &best);
    for step in 2..=8 {
        trainer.write("last.ckpt", lightning(step));
        site.run("push trainer URL --grace 0s");
    }
    assert_eq!(site.steps(), [8, 7, 6, 5, 4]);
    assert_eq!((site.get("last.ckpt"), site.keys(".ckpt-sync/objects/").len()), (Some(lightning(8)), 1));
    site.run("verify URL");
    site.run(&format!("rollback URL {}", site.listed("id")[2].as_str().unwrap()));
    assert_eq!((site.get("last.ckpt"), site.pulled().read("best.ckpt")), (Some(lightning(6)), Some(best)));
}

#[test]
fn a_lightning_checkpoint_without_a_whole_last_ckpt_gets_a_copy_in_its_place() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    for (name, step) in [("epoch=0-step=2.ckpt", 2), ("epoch=1-step=4.ckpt", 4)] {
        trainer.write(name, lightning(step));
    }
    trainer.write("last.ckpt", &lightning(4)[..100]);
    site.run("publish trainer URL -- cmp trainer/last.ckpt trainer/epoch=1-step=4.ckpt");
    assert_eq!(trainer.aside(), ["last.ckpt"]);
    site.run("rollback URL epoch=0-step=2.ckpt");
    let pulled = site.pulled();
    assert_eq!(pulled.read("last.ckpt"), Some(lightning(2)));
    // From another file system Lightning would write through a link.
    for dir in [trainer, pulled] {
        assert_eq!(
            std::os::unix::fs::MetadataExt::nlink(&dir.path("last.ckpt").symlink_metadata().unwrap()),
            1
        );
        assert!(!dir.path("last.ckpt").is_symlink());
    }
}

#[test]
fn a_restore_leaves_nemo_one_last_and_its_lowest_loss() {
    let site = Site::directory();
    let (old, new) = (site.dir("old"), site.dir("new"));
    old.write("m--val_loss=0.90-step=2-last.ckpt", torch(2));
    site.run("publish old URL -- true");
    site.run("publish new URL -- rm new/*-last.ckpt");
    for (name, step) in [("0.30-step=4", 4), ("0.50-step=6", 6), ("0.50-step=6-last", 6)] {
        new.write(&format!("m--val_loss={name}.ckpt"), torch(step));
    }
    site.run("push new URL");
    site.run("publish old URL -- true");
    assert_eq!(old.names(), ["m--val_loss=0.30-step=4.ckpt", "m--val_loss=0.50-step=6-last.ckpt"]);
}

#[test]
fn a_copy_that_was_cut_off_is_passed_over_and_a_later_turn_is_taken_up() {
    let site = Site::in_process();
    let source = site.dir("source");
    let copy = |step: u64, but: &str| {
        save(&source, step, Some(2));
        let names =
            source.names().into_iter().filter(|name| name.starts_with(&format!("checkpoint-{step}/")));
        names
            .filter(|name| !name.ends_with(but))
            .for_each(|name| site.put(&name, source.read(&name).unwrap()));
    };
    [2, 4, 6].into_iter().for_each(|step| copy(step, "nothing"));
    copy(8, "rng_state_0.pth");
    copy(10, "optimizer.pt");
    site.put("checkpoint-10/optimizer.pt", &torch(10)[..50]);
    let resume = "publish trainer URL -- ls trainer";
    assert_eq!(site.run(resume).said("falling back").out(), "checkpoint-2\ncheckpoint-6\n");
    copy(12, "nothing");
    assert!(site.run(resume).out().contains("checkpoint-12"));
    site.run("reset URL");
    assert_eq!(site.run(resume).out(), "");
}

#[test]
fn a_prefix_whose_only_checkpoint_lacks_a_listed_shard_is_an_error() {
    let site = Site::directory();
    site.put("step-2/.metadata", pickle(&["__0_0.distcp", "__1_0.distcp"]));
    site.put("step-2/__0_0.distcp", "shard");
    site.fails("publish trainer URL -- true", 12).said("__1_0.distcp");
}

#[test]
fn what_our_own_failed_upload_left_is_not_taken_for_another_programs_turn() {
    let site = Site::in_process();
    let trainer = site.dir("trainer");
    trainer.write("rl_model_8_steps.zip", suited_to("a.zip", 8));
    trainer.write("rl_model_replay_buffer_8_steps.pkl", suited_to("a.pkl", 8));
    site.proxy().spoil(Fault::Answer(403, "AccessDenied"), |seen| seen.is("PUT", "steps.pkl"));
    site.fails("push trainer URL", 13);
    site.put("rl_model_8_steps.zip", suited_to("a.zip", 8));
    site.fails("pull URL worker", 10);
}

#[test]
fn a_first_save_that_is_cut_off_leaves_no_empty_folder() {
    let site = Site::directory();
    site.fails("publish trainer URL -- mkdir trainer/checkpoint-2; printf PK > trainer/checkpoint-2/own.pt; kill -9 $$", 137);
    assert_eq!(site.run("publish trainer URL -- ls trainer").out(), "");
}

/// A worker whose checkpoint has been changed, and which has then pulled the next and kept only that.
fn prune_after(site: &Site, change: impl FnOnce(&Dir)) -> Dir {
    let (trainer, worker) = (site.dir("trainer"), site.dir("worker"));
    save(&trainer, 2, None);
    site.run("push trainer URL");
    site.run("pull URL worker");
    change(&worker);
    save(&trainer, 4, None);
    site.run("push trainer URL");
    site.run("pull URL worker --keep 1 --grace 0s");
    worker
}

#[test]
fn a_marker_that_has_been_rewritten_does_not_outlive_its_weights() {
    let (site, edited) = (Site::directory(), r#"{"edited": true}"#);
    let worker = prune_after(&site, |worker| worker.write("checkpoint-2/trainer_state.json", edited));
    assert_eq!(top_names(&worker), ["checkpoint-4"]);
    assert!(worker.all_files().iter().any(|file| std::fs::read(file).unwrap() == edited.as_bytes()));
}

#[test]
fn a_folder_that_a_cut_off_install_has_changed_is_not_pruned_by_halves() {
    let site = Site::directory();
    let worker = prune_after(&site, |worker| {
        let mut ledger: serde_json::Value =
            serde_json::from_str(&worker.text(".ckpt-sync/state.json")).unwrap();
        ledger["installing"] = json!(worker.names());
        worker.write(".ckpt-sync/state.json", ledger.to_string());
        worker.write("checkpoint-2/trainer_state.json", r#"{"of": "a second save"}"#);
    });
    assert_eq!(top_names(&worker), ["checkpoint-4"]);
}
