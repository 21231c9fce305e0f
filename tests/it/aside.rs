//! `aside/` keeps all that a user wrote, and only the last of what a dying trainer left.

use std::fs::File;
use std::io::Write;

use crate::harness::weights::torch;
use crate::harness::{Site, eventually, saves};

#[test]
fn half_saves_are_forgotten_and_what_the_user_put_there_is_not() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    saves::save(&trainer, 1, None);
    site.run("push trainer URL");
    trainer.write("checkpoint-2/model.safetensors", "the user's only copy");
    let by_hand = "mkdir trainer/checkpoint-3; echo merged >trainer/checkpoint-3/my_merge.bin; exit 1";
    site.fails(&format!("publish trainer URL -- {by_hand}"), 1);
    for _ in 0..6 {
        let half_save =
            "mkdir trainer/checkpoint-2; echo half $$ >trainer/checkpoint-2/model.safetensors; exit 1";
        site.fails(&format!("publish trainer URL -- {half_save}"), 1);
    }
    let aside = site.dir("trainer/.ckpt-sync/aside");
    assert_eq!(["half", "only copy", "merged"].map(|text| aside.files_holding(text).len()), [2, 1, 1]);
}

#[test]
fn a_follower_keeps_a_workers_edit_of_a_side_file_or_of_a_checkpoints_file() {
    let beside_checkpoint: fn(&Site, u64) = |site, step| saves::save(&site.dir("trainer"), step, None);
    let in_snapshot: fn(&Site, u64) = |site, step| site.dir("trainer").write("model.pt", torch(step));
    for save in [beside_checkpoint, in_snapshot] {
        let site = Site::directory();
        let (worker, _follower) = (site.dir("worker"), site.start("follow URL worker --side-interval 50ms"));
        for step in 1..=3 {
            site.dir("trainer").write("results.md", format!("trainer {step}\n"));
            save(&site, step);
            site.run("push trainer URL");
            worker.await_text("results.md", &format!("trainer {step}\n"));
            if step == 1 {
                let mut results = File::options().append(true).open(worker.path("results.md")).unwrap();
                results.write_all(b"the worker's score\n").unwrap();
            }
        }
        assert_eq!(
            (worker.files_holding("worker's score").len(), worker.aside()),
            (1, vec!["results.md".into()])
        );
    }
}

#[test]
fn a_link_to_snapshots_leaves_no_empty_folders() {
    let site = Site::directory();
    let (worker, _follower) =
        (site.dir("worker"), site.start("follow URL worker --link current --keep 1 --grace 0s"));
    for version in ["one", "two", "three"] {
        site.dir("trainer").write("w.pt", version);
        site.run("push trainer URL");
        worker.await_text("current/w.pt", version);
    }
    let folders = || {
        let entries = std::fs::read_dir(&worker.0).unwrap().flatten();
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("commit-")).count()
    };
    eventually("one folder is left", || folders() == 1);
}
