//! Which changes to a directory become commits.

use std::fs::File;
use std::io::Write;

use crate::harness::trainer::content;
use crate::harness::{STATE, Site, eventually, name, on_each_server};

on_each_server!(
    new_bytes_with_the_same_size_and_mtime_are_published,
    nothing_is_published_while_the_trainer_holds_its_lock
);

fn new_bytes_with_the_same_size_and_mtime_are_published(site: Site) {
    let (trainer, _publisher) = (site.dir("trainer"), site.start("publish trainer URL").ready());
    trainer.write("w.pt", content("one", 5000));
    site.run("flush trainer");
    let mtime = trainer.path("w.pt").metadata().unwrap().modified().unwrap();
    trainer.write("w.pt", content("two", 5000));
    File::open(trainer.path("w.pt")).unwrap().set_modified(mtime).unwrap();
    site.run("wait URL --for checkpoint");
    eventually("it is committed", || site.listed("id").len() == 2);
    assert_eq!(site.pulled().read("w.pt"), Some(content("two", 5000)));
    trainer.write("w.pt", content("two", 5000));
    site.run("flush trainer");
    assert_eq!(site.listed("id").len(), 2, "the same bytes again are no new commit");
}

fn nothing_is_published_while_the_trainer_holds_its_lock(site: Site) {
    let (trainer, _publisher) = (site.dir("trainer"), site.start("publish trainer URL").ready());
    trainer.write(".lock", "");
    trainer.save(1);
    site.fails("flush trainer", 14).said("the trainer holds .lock");
    assert!(site.keys("").iter().all(|key| key.starts_with(".ckpt-sync/")));
    trainer.remove(".lock");
    eventually("it is published", || site.has(".ready"));
    assert_eq!(site.plain(), Some((1, "first".into())));
}

#[test]
fn a_file_that_is_open_for_writing_holds_back_its_checkpoint() {
    let site = Site::directory();
    let (trainer, publisher) =
        (site.dir("trainer"), site.start("publish trainer URL --alarm-after 100ms").ready());
    trainer.write_files(&name(1), "first", 1000);
    let open = File::options().append(true).open(trainer.path(&format!("{}.meta", name(1)))).unwrap();
    trainer.write(STATE, name(1));
    site.fails("flush trainer --finish", 14).said("open for writing");
    publisher.await_log("work is not reaching the bucket");
    assert!(!site.has(STATE) && !site.has(".finished"));
    drop(open);
    publisher.await_log("committed").await_log("the alarm is over");
}

#[test]
fn a_state_file_reads_the_same_however_it_was_saved() {
    let site = Site::directory();
    let (trainer, _publisher) = (site.dir("trainer"), site.start("publish trainer URL").ready());
    for (number, (before, after)) in (1..).zip([("", ""), ("", "\n"), ("", "\r\n"), ("\u{FEFF}", "\n")]) {
        trainer.write_files(&name(number), "first", 100);
        trainer.write(STATE, "");
        trainer.write(STATE, format!("{before}{}{after}", name(number)));
        site.run("flush trainer");
        assert_eq!(site.pulled().text(STATE), format!("{}{after}", name(number)));
    }
}

#[test]
fn a_tensorflow_directory_arrives_with_paths_that_hold_anywhere() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    for step in [1, 10] {
        trainer.write_files(&format!("ckpt-{step}"), &format!("step {step}"), 100);
    }
    let pointer = |step| format!("model_checkpoint_path: \"{}/ckpt-{step}\"\n", trainer.0.display());
    trainer.write("checkpoint", pointer(1));
    site.fails("push trainer URL", 14).said("\"ckpt-10\" is incomplete");
    assert_eq!(
        site.pulled().names(),
        ["checkpoint", "ckpt-1.data-00000-of-00001", "ckpt-1.index", "ckpt-1.meta"]
    );
    trainer.write("checkpoint", pointer(10));
    site.run("push trainer URL");
    assert_eq!(site.pulled().text("checkpoint"), "model_checkpoint_path: \"ckpt-10\"\n");
    assert_eq!(site.listed("layout"), ["tensorflow", "tensorflow"]);
}

#[test]
fn auto_waits_for_weights_and_moves_to_a_known_layout() {
    let site = Site::directory();
    let (trainer, publisher) = (site.dir("trainer"), site.start("publish trainer URL").ready());
    trainer.write("config.json", "{}");
    let mut log = File::create(trainer.path("train.log")).unwrap();
    log.write_all(b"starting\n").unwrap();
    assert!(site.run("flush trainer --json").json()["newest"].is_null());
    assert!(!site.has(".ready"));
    trainer.write("init.pt", "weights");
    publisher.await_log("committed \"snapshot\"").said("it is unconfirmed");
    assert_eq!(site.pulled().names(), ["config.json", "init.pt", "train.log"]);
    trainer.save(1);
    publisher.await_log(&format!("committed \"{}\"", name(1)));
    assert_eq!(site.pulled().current(), Some((1, "first".into())));
}

#[test]
fn a_log_that_keeps_growing_neither_holds_back_the_weights_nor_makes_commits() {
    let site = Site::directory();
    let (trainer, publisher) = (site.dir("trainer"), site.start("publish trainer URL").ready());
    let append = || {
        writeln!(File::options().append(true).create(true).open(trainer.path("metrics.csv")).unwrap(), "1,2")
            .unwrap()
    };
    trainer.write("w.pt", "weights");
    eventually("the weights are committed", || {
        append();
        publisher.log().contains("committed")
    });
    for _ in 0..3 {
        append();
        std::thread::sleep(std::time::Duration::from_millis(450));
    }
    assert_eq!(site.listed("id").len(), 1);
    site.run("flush trainer");
    assert_eq!(site.pulled().read("metrics.csv"), trainer.read("metrics.csv"));
}

#[test]
fn ready_can_wait_for_the_trainers_word() {
    let site = Site::directory();
    let (trainer, _publisher) =
        (site.dir("trainer"), site.start("publish trainer URL --ready-when trainer").ready());
    trainer.save(0);
    site.run("flush trainer");
    assert!(site.has(STATE) && !site.has(".ready"));
    trainer.write(".ready", "");
    site.run("wait URL --for ready");
}

#[test]
fn a_push_of_nothing_exits_10_and_writes_nothing() {
    let site = Site::directory();
    site.fails("push trainer URL", 2).said("not a directory");
    site.dir("trainer").write("notes.txt", "no weights");
    site.fails("push trainer URL", 10).said("--layout files");
    assert!(!site.dir("").has("store"));
    site.run("push trainer URL --layout files");
    assert_eq!(site.pulled().text("notes.txt"), "no weights");
}

#[test]
fn a_link_to_bytes_that_would_not_travel_makes_a_checkpoint_incomplete() {
    let site = Site::directory();
    let (trainer, link) = (site.dir("trainer"), format!("{}.weights", name(1)));
    trainer.write("blobs/x", "weights");
    std::os::unix::fs::symlink("blobs/x", trainer.path(&link)).unwrap();
    trainer.save(1);
    site.fails("push trainer URL", 10).said("would not travel");
    trainer.remove(&link);
    std::os::unix::fs::symlink(format!("./{}.index", name(1)), trainer.path(&link)).unwrap();
    site.run("push trainer URL");
    assert_eq!(site.pulled().read(&link), Some(content("first", 100)));
}

#[test]
fn a_finished_marker_is_withdrawn_by_new_weights_and_not_by_a_late_result() {
    let site = Site::directory();
    let (trainer, _publisher) = (site.dir("trainer"), site.start("publish trainer URL").ready());
    let is_finished_after = |path: &str, text: &str| {
        trainer.write(path, text);
        site.run("flush trainer");
        site.has(".finished")
    };
    assert!(!is_finished_after("w.pt", "one") && is_finished_after(".finished", ""));
    assert!(is_finished_after("results.json", "{}") && site.has("results.json"));
    assert!(!is_finished_after("w.pt", "two") && !is_finished_after("w.pt", "three"));
    assert!(is_finished_after(".finished", "again"));
}

#[test]
fn another_layouts_checkpoint_is_committed_and_stray_weights_are_named() {
    let site = Site::directory();
    site.push([9]);
    let other = site.dir("other");
    other.write_files("ckpt-100", "first", 10);
    other.write("checkpoint", "model_checkpoint_path: \"ckpt-100\"\n");
    other.write("final_model.h5", "weights");
    site.run("push other URL --side-files off").said("leaving out \"final_model.h5\"");
    assert_eq!((site.steps(), site.has(STATE), site.has("checkpoint")), (vec![100, 9], false, true));
    site.fails("pull URL worker --checkpoint ckpt-10 --if-exists", 10).said("did you mean \"ckpt-100\"");
}

#[test]
fn deleted_weights_and_a_changed_log_or_note_are_no_snapshot() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    ["a.pt", "b.pt"].iter().for_each(|path| trainer.write(path, "weights"));
    site.run("push trainer URL");
    for (deleted, written) in [("a.pt", "train.log"), ("b.pt", "state.json")] {
        trainer.remove(deleted);
        trainer.write(written, "text");
        site.run("push trainer URL").said("a deletion alone makes no commit");
    }
    assert_eq!(
        (site.pulled().names(), site.listed("id").len()),
        (["a.pt", "b.pt", "train.log"].map(String::from).into(), 1)
    );
}

fn date_in_an_hour(dir: &crate::harness::Dir, paths: &[String]) {
    let later = std::time::SystemTime::now() + std::time::Duration::from_secs(3600);
    paths.iter().for_each(|path| std::fs::File::open(dir.path(path)).unwrap().set_modified(later).unwrap());
}

#[test]
fn a_checkpoint_that_is_dated_in_the_future_holds_back_no_later_one() {
    let site = Site::directory();
    let (trainer, _publisher) = (site.dir("trainer"), site.start("publish trainer URL").ready());
    for step in 1..=3 {
        crate::harness::saves::save(&trainer, step, None);
        if step == 1 {
            date_in_an_hour(&trainer, &trainer.names());
        }
        site.run("flush trainer");
    }
    assert_eq!(site.steps(), [3, 2, 1]);
}

#[test]
fn a_file_that_is_dated_in_the_future_lets_no_torn_one_pass() {
    let site = Site::directory();
    let (trainer, whole) = (site.dir("trainer"), crate::harness::weights::safetensors(1));
    trainer.write("base.safetensors", &whole);
    date_in_an_hour(&trainer, &trainer.names());
    let publisher = site.start("publish trainer URL").ready();
    publisher.await_log("committed");
    trainer.write("model.safetensors", &whole[..whole.len() - 1]);
    site.fails("flush trainer", 14).said("model.safetensors");
    assert_eq!(site.pulled().names(), ["base.safetensors"]);
}
