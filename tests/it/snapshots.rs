//! A whole directory as one checkpoint: torn files, and what earlier saves teach about the next.

use crate::harness::saves::mtime;
use crate::harness::weights::{suited_to, torch, torch_with};
use crate::harness::{Dir, Site, eventually};

#[test]
fn a_torn_file_makes_no_snapshot_unless_checks_are_off() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    trainer.write("ckpt.pt", torch(1));
    site.run("push trainer URL");
    for torn in [torch_with(2, &[], 1), torch(2)[..99].into(), Vec::new()] {
        trainer.write("ckpt.pt", torn);
        assert!(site.run("explain trainer").out().contains("incomplete"));
        site.run("publish trainer URL -- cmp trainer/ckpt.pt store/ckpt.pt");
        assert_eq!(site.get("ckpt.pt"), Some(torch(1)));
    }
    trainer.write("ckpt.pt", &torch(2)[..99]);
    site.fails("push trainer URL", 14).said("--check-formats=false");
    site.run("push trainer URL --check-formats=false");
    assert_eq!(site.listed("layout"), ["torch", "torch"]);
}

#[test]
fn a_trainer_that_rewrites_one_torch_file_needs_no_quiet_but_weights_without_their_json_do() {
    let site = Site::directory();
    let (trainer, mut step) = (site.dir("trainer"), 0);
    let publisher = site.start("publish trainer URL --settle 1h --alarm-after 1ms").ready();
    trainer.write("config.json", "{}");
    eventually("a save is committed", || {
        step += 1;
        trainer.write("ckpt.pt", torch(step));
        !site.listed("id").is_empty()
    });
    drop(publisher);
    // A note beside one pushed save may be set-up. It takes two to show that each save writes it.
    for _ in 0..2 {
        step += 1;
        trainer.write("ckpt.pt", torch(step));
        write_json_later(&trainer, step);
        site.run("push trainer URL");
    }
    let is_complete =
        || site.run("explain trainer --json --settle 1h").json()["checkpoints"][0]["complete"] == true;
    trainer.write("ckpt.pt", torch(step + 1));
    assert!(!is_complete());
    write_json_later(&trainer, step + 1);
    assert!(is_complete());
}

fn write_json_later(trainer: &Dir, step: u64) {
    eventually("the JSON is the later file", || {
        trainer.write("meta.json", suited_to("meta.json", step));
        mtime(trainer, "meta.json") > mtime(trainer, "ckpt.pt")
    });
}

#[test]
fn keras_weights_beside_the_epoch_before_are_no_checkpoint() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    trainer.write("backup/latest.weights.h5", "epoch 1");
    trainer.write("backup/training_metadata.json", r#"{"epoch": 1}"#);
    site.run("push trainer URL");
    trainer.write("backup/latest.weights.h5", "epoch 2");
    site.fails("push trainer URL", 14).said("training_metadata.json");
    assert_eq!(site.listed("layout"), ["keras"]);
}

#[test]
fn a_file_that_the_last_two_saves_rewrote_is_awaited_until_a_second_save_leaves_it_alone() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    let _publisher = site.start("publish trainer URL").ready();
    for step in 1..=2 {
        ["model.pt", "optim.pt"].iter().for_each(|name| trainer.write(name, torch(step)));
        site.run("flush trainer");
    }
    trainer.write("model.pt", torch(3));
    site.fails("flush trainer", 14).said("optim.pt");
    assert_eq!(site.pulled().read("model.pt"), Some(torch(2)));
    trainer.write("model.pt", torch(4));
    site.run("flush trainer");
    assert_eq!(site.pulled().read("model.pt"), Some(torch(4)));
}

#[test]
fn a_marker_does_not_end_a_save_that_lacks_a_usual_file() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    let _publisher = site.start("publish trainer URL").ready();
    let write =
        |names: &[&str], step| names.iter().for_each(|name| trainer.write(name, suited_to(name, step)));
    for step in 1..=2 {
        write(&["ckpt/__0_0.distcp", "extra.pt"], step);
        write(&["ckpt/.metadata"], step);
        site.run("flush trainer");
    }
    write(&["ckpt/__0_0.distcp", "ckpt/.metadata"], 3);
    site.fails("flush trainer", 14).said("extra.pt");
}

#[test]
fn a_whole_numbered_file_like_the_last_is_committed_even_if_the_trainer_then_crashes() {
    let site = Site::directory();
    (1..=2).for_each(|step| site.dir("made").write(&format!("ckpt_{step}.pt"), torch(step)));
    site.fails("publish trainer URL -- cp made/ckpt_1.pt trainer; $BINARY flush trainer; cp made/ckpt_2.pt trainer; exit 143", 143);
    assert_eq!(site.pulled().names(), ["ckpt_1.pt", "ckpt_2.pt"]);
    assert_eq!(site.confirmed("id").len(), 2);
}

#[test]
fn small_files_that_never_rest_do_not_hold_back_the_weights() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    let _publisher = site.start("publish trainer URL --settle 1s").ready();
    // All versions have one length, since a log that gets shorter has its earlier lines kept in a further file.
    let line = || format!("{:020}", fastrand::u64(..));
    let chatter = || ["log.txt", "loss.png"].iter().for_each(|name| trainer.write(name, line()));
    chatter();
    trainer.write("ckpt.pt", torch(1));
    eventually("the weights are committed", || {
        chatter();
        site.has("ckpt.pt")
    });
    site.run("flush trainer --finish");
    assert_eq!(site.pulled().names(), trainer.names());
}
