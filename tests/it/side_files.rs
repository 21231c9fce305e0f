//! Files that are in no checkpoint.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use crate::harness::proxy::{Fault, Gate};
use crate::harness::saves::save;
use crate::harness::trainer::content;
use crate::harness::weights::safetensors;
use crate::harness::{MIB, STATE, Site, assert_order, eventually, name, on_each_server};

on_each_server!(
    side_files_go_up_at_an_interval_come_back_and_are_not_sent_twice,
    a_stuck_side_file_holds_back_finished_and_no_checkpoint,
    a_log_beside_a_snapshot_outlives_the_commits_that_had_it,
);

fn side_files_go_up_at_an_interval_come_back_and_are_not_sent_twice(site: Site) {
    let (trainer, worker) = (site.dir("trainer"), site.dir("worker"));
    let publisher = site.start("publish trainer URL --side-interval 100ms --exclude *.secret").ready();
    let _follower = site.start("follow URL worker --side-interval 100ms --exclude videos");
    ["params.json", "videos/1.mp4", "key.secret", "draft.tmp", "checkpoint"]
        .iter()
        .for_each(|path| trainer.write(path, "{}"));
    std::fs::set_permissions(trainer.path("params.json"), PermissionsExt::from_mode(0o750)).unwrap();
    let mut trace = File::create(trainer.path("trace.csv")).unwrap();
    for text in ["1\n", "1\n2\n"] {
        trace.write_all(&text.as_bytes()[text.len() - 2..]).unwrap();
        site.await_text("trace.csv", text);
        worker.await_text("trace.csv", text);
    }
    site.await_text("videos/1.mp4", "{}");
    assert_eq!(site.plain_keys(), ["params.json", "trace.csv", "videos/1.mp4"]);
    assert!(!site.plain_writes().contains(&"PUT .lock".into()));
    trainer.save(1);
    site.run("flush trainer");
    let export = content("final", 9 * MIB);
    trainer.write("final.weights", &export);
    trainer.remove("videos/1.mp4");
    publisher.terminate();
    eventually("the export arrives", || worker.read("final.weights").as_ref() == Some(&export));
    assert!(!worker.has("videos"));

    site.proxy().take();
    site.run("publish other URL -- echo 3 >>other/trace.csv");
    assert_eq!(site.plain_writes(), ["PUT trace.csv", "PUT .finished"]);
    let path = std::path::Path::new("params.json");
    assert_eq!(site.dir("other").describe()[path], trainer.describe()[path]);
    assert!(site.text("trace.csv") == "1\n2\n3\n" && site.dir("other").has("videos/1.mp4"));
    assert!(site.keys(".ckpt-sync/objects/found-").is_empty());
}

fn a_stuck_side_file_holds_back_finished_and_no_checkpoint(site: Site) {
    let (trainer, worker, gate) = (site.dir("trainer"), site.dir("worker"), Gate::new());
    site.proxy().spoil(Fault::Hold(gate.clone()), |seen| seen.is("PUT", ".csv"));
    let _publisher = site.start("publish trainer URL --side-interval 50ms --concurrency 4").ready();
    let _follower = site.start("follow URL worker --side-interval 1h");
    (0..8).for_each(|number| trainer.write(&format!("trace-{number}.csv"), "1"));
    site.proxy().await_request(|seen| seen.is("PUT", ".csv"));
    trainer.save(1);
    worker.await_checkpoint(1);
    trainer.save(2);
    trainer.write("last.txt", "words");
    trainer.write(".finished", "");
    worker.await_checkpoint(2);
    site.fails("flush trainer --timeout 1s", 14);
    assert!(!site.has(".finished"));
    gate.cancel();
    eventually(".finished arrives", || worker.has(".finished"));
    assert!(worker.text("last.txt") == "words" && worker.has("trace-7.csv"));
    assert_order(&site.plain_writes(), &["PUT last.txt", "PUT .finished"]);
}

fn a_log_beside_a_snapshot_outlives_the_commits_that_had_it(site: Site) {
    let trainer = site.dir("trainer");
    trainer.write("train.log", "1\n");
    trainer.write("w.pt", "one");
    site.run("push trainer URL");
    let publisher = site.start("publish trainer URL").ready();
    let mut log = File::options().append(true).open(trainer.path("train.log")).unwrap();
    log.write_all(b"2\n").unwrap();
    trainer.write("w.pt", "two");
    site.run("flush trainer");
    publisher.terminate();
    site.run("unlock URL");
    assert_eq!((site.text("train.log"), site.pulled().text("train.log")), ("1\n2\n".into(), "1\n2\n".into()));
    drop(log);
    trainer.write("w.pt", "three");
    site.run("push trainer URL");
    assert_eq!(site.pulled().text("train.log"), "1\n2\n");
    site.run("verify URL");
}

#[test]
fn a_torn_or_open_file_never_replaces_a_whole_one() {
    let site = Site::directory();
    let (trainer, _publisher) = (site.dir("trainer"), site.start("publish trainer URL").ready());
    save(&trainer, 2, None);
    site.run("flush trainer");
    trainer.write("model.safetensors", safetensors(1));
    site.run("flush trainer");
    trainer.write("model.safetensors", &safetensors(2)[..500]);
    let mut video = File::create(trainer.path("episode.mp4")).unwrap();
    video.write_all(b"half").unwrap();
    let flushed = site.fails("flush trainer --json", 14);
    flushed.said("\"episode.mp4\" is open for writing").said("\"model.safetensors\" has 500 of its");
    assert!(site.get("model.safetensors") == Some(safetensors(1)) && !site.has("episode.mp4"));
}

#[test]
fn weights_of_an_unknown_format_stay_behind_after_a_crash() {
    let site = Site::directory();
    site.push([1]);
    site.fails(
        "publish trainer URL -- echo half >trainer/export.onnx; echo why >trainer/crash.txt; exit 1",
        1,
    )
    .said("may be half written");
    for line in ["publish trainer URL -- true", "publish trainer URL -- true", "push trainer URL"] {
        site.fails(line, 14).said("touch it");
    }
    assert!(!site.has("export.onnx") && site.has("crash.txt"));
    site.run("publish trainer URL -- touch trainer/export.onnx");
    assert!(site.has("export.onnx"));

    let alone = "publish w file://./alone --layout none";
    let killed = site.start(&format!("{alone} -- echo half >w/p.dill; exec sleep 100"));
    site.dir("w").await_text("p.dill", "half\n");
    drop(killed);
    site.fails(&format!("{alone} -- touch w/bad$(printf '\\377').txt"), 14)
        .said("touch it")
        .said("not UTF-8");
    assert!(!site.dir("alone").has("p.dill"));
}

#[test]
fn no_part_of_a_checkpoint_travels_as_a_side_file() {
    let site = Site::directory();
    let (trainer, publisher) =
        (site.dir("trainer"), site.start("publish trainer URL --side-interval 20ms").ready());
    trainer.write("checkpoint-2/config.json", "{}");
    trainer.write("a-unfinished", "");
    trainer.write("args.json", "{}");
    site.await_text("args.json", "{}");
    save(&trainer, 2, None);
    trainer.write("checkpoint-4/config.json", "{}");
    trainer.write("tmp-checkpoint-6/config.json", "{}");
    site.fails("flush trainer", 14);
    publisher.terminate();
    assert_eq!(site.keys(".ckpt-sync/side/file-").len(), 2);
    assert!(site.keys("checkpoint-4").is_empty() && site.keys("tmp-").is_empty());
    site.put("checkpoint-8/config.json", "{}");
    site.put("data/set.bin", "someone's");
    site.put("README.md", "someone's");
    let pulled = site.pulled();
    assert!(pulled.has("README.md") && !pulled.has("checkpoint-8") && !pulled.has("data"));
}

#[test]
fn workers_share_a_prefix_without_a_lease_and_cannot_touch_its_checkpoints() {
    let site = Site::in_process();
    let (trainer, _publisher) = (site.dir("trainer"), site.start("publish trainer URL").ready());
    trainer.save(1);
    site.run("flush trainer");
    let workers = [0, 1, 2].map(|k| {
        site.dir(&format!("w{k}")).write_files(&name(1), "a worker's", 10);
        site.dir(&format!("w{k}")).write(STATE, "a worker's");
        site.start(&format!(
            "publish w{k} URL --layout none --side-files upload -- echo {k} >w{k}/trace-{k}.csv"
        ))
    });
    for worker in workers {
        worker.exits(0).said("is named like a file of the prefix's checkpoints");
    }
    assert_eq!(site.plain(), Some((1, "first".into())));
    assert!(!site.has(".finished"));
    site.run("pull URL traces --layout none");
    assert_eq!(site.dir("traces").names(), ["trace-0.csv", "trace-1.csv", "trace-2.csv"]);

    site.dir("above").write(&format!("model/{}.index", name(1)), "other bytes");
    site.run("push above s3://bucket/run --layout none").said("has the key of a checkpoint's file");
    site.run("verify URL");
}

#[test]
fn a_prefix_of_side_files_alone_has_no_head_and_passes_for_no_checkpoint() {
    let site = Site::directory();
    site.dir("logs").write("policy.dill", "weights");
    site.fails("pull URL early --layout none", 10);
    site.run("push logs URL --layout none");
    assert!(!site.has(".ckpt-sync/head") && site.plain_keys() == ["policy.dill"]);
    site.fails("pull URL worker", 10).said("--layout none");
    assert_eq!(site.run("follow URL worker --layout none -- cat worker/policy.dill").out(), "weights");
    assert_eq!(site.run("publish trainer URL -- ls trainer").out(), "");
}

#[test]
fn bytes_that_a_directory_never_had_are_saved_on_either_side() {
    let site = Site::directory();
    site.push([1]);
    site.put("notes.txt", "someone's");
    site.put("state.json", "new");
    let node = site.dir("node");
    node.write("state.json", "old");
    File::open(node.path("state.json")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(30));
    node.write("notes.txt", "this node's");
    site.run("publish node URL -- true").said("its bytes are now at");
    assert_eq!((site.text("notes.txt"), node.text("state.json")), ("this node's".into(), "new".into()));
    let sheltered: Vec<_> = site.keys(".ckpt-sync/objects/found-").iter().map(|key| site.text(key)).collect();
    assert_eq!((sheltered, node.aside()), (vec!["someone's".into()], vec!["state.json".into()]));
}

#[test]
fn a_side_file_is_checked_against_its_record_and_never_written_through_a_link() {
    let site = Site::in_process();
    site.dir("trainer").write("logs/trace.csv", "1,2\n");
    site.push([1]);
    site.proxy().spoil(Fault::Corrupt, |seen| seen.is("GET", "trace.csv"));
    site.fails("pull URL worker", 12).said("do not match their SHA-256");
    assert!(site.dir("worker").current().is_some() && !site.dir("worker").has("logs"));
    site.proxy().heal();
    std::fs::create_dir(site.dir("outside").0).unwrap();
    std::os::unix::fs::symlink("../outside", site.dir("worker").path("logs")).unwrap();
    site.run("pull URL worker");
    assert!(site.dir("outside").names().is_empty());
}

#[test]
fn an_export_that_a_rollback_or_a_reset_has_abandoned_does_not_come_back() {
    let site = Site::directory();
    site.dir("trainer").write("notes.txt", "kept");
    let trainer = site.push([1, 2]);
    trainer.write("final.onnx", "of step 2");
    site.run("push trainer URL");
    assert!(site.pulled().has("final.onnx"));
    site.run(&format!("rollback URL {}", name(1)));
    let pulled = site.pulled();
    assert!(!pulled.has("final.onnx") && pulled.has("notes.txt"));
    site.run("publish second URL -- true");
    site.dir("second").save(2);
    site.run("push second URL");
    assert!(!site.pulled().has("final.onnx"));
    site.run("reset URL");
    assert_eq!(site.run("publish fresh URL -- ls fresh").out(), "");
    assert_eq!(site.run("publish trainer URL -- ls trainer").out(), "notes.txt\n");
    assert!(site.steps().is_empty() && site.run("publish other URL -- ls other").out() == "notes.txt\n");
}

#[test]
fn a_side_file_that_the_store_refuses_raises_the_alarm_and_fails_the_flush() {
    let site = Site::in_process();
    site.proxy().spoil(Fault::Answer(403, "AccessDenied"), |seen| seen.is("PUT", "trace.csv"));
    let (trainer, publisher) =
        (site.dir("trainer"), site.start("publish trainer URL --side-interval 100ms --lease-ttl 1s").ready());
    trainer.save(1);
    trainer.write("trace.csv", "1");
    site.fails("flush trainer --finish", 13);
    eventually("status shows it", || {
        site.status()["alarm"].as_str().is_some_and(|alarm| alarm.contains("trace.csv"))
    });
    assert!(site.plain().is_some() && !site.has(".finished"));
    site.proxy().heal();
    publisher.await_log("the alarm is over");
    assert_eq!(site.text("trace.csv"), "1");
}

#[test]
fn an_older_commits_attachment_is_no_side_files_to_replace() {
    let (site, attach) = (Site::directory(), "--attach model_{step}.onnx");
    let trainer = site.dir("trainer");
    for step in [1, 2] {
        save(&trainer, step, None);
        trainer.write(&format!("model_{step}.onnx"), "graph");
    }
    site.run(&format!("push trainer URL {attach}"));
    save(&trainer, 3, None);
    site.run(&format!("push trainer URL {attach}"));
    site.dir("worker").write("model_1.onnx", "other");
    trainer.write("model_2.onnx", "other");
    for (line, code) in [("push worker URL --layout none", 0), ("push trainer URL", 14)] {
        site.fails(line, code).said("has the key of a checkpoint's file");
    }
    site.run("verify URL");
    assert_eq!(site.steps(), [3, 2, 1]);
}

#[test]
fn what_a_guessed_snapshot_held_becomes_side_files_when_checkpoints_come() {
    let site = Site::directory();
    let (trainer, _publisher) =
        (site.dir("trainer"), site.start("publish trainer URL --side-interval 10ms").ready());
    trainer.write("hparams.json", "{}");
    trainer.write("base.safetensors", safetensors(0));
    site.run("flush trainer");
    trainer.save(1);
    site.run("flush trainer");
    let pulled = site.pulled();
    assert!(pulled.current().is_some() && pulled.has("hparams.json") && pulled.has("base.safetensors"));
}

#[test]
fn a_snapshot_is_restored_with_logs_and_no_other_side_file() {
    let site = Site::directory();
    site.dir("trainer").write("w.pt", "weights");
    site.run("push trainer URL");
    ["state.json", "more.log"].iter().for_each(|path| site.dir("beside").write(path, "1"));
    site.run("push beside URL --layout none");
    assert_eq!(site.run("publish other URL -- ls other").out(), "more.log\nw.pt\n");
}

#[test]
fn two_writers_of_one_side_file_lose_none_of_each_others_bytes() {
    let site = Site::directory();
    for (dir, text) in [("a", "one"), ("b", "two"), ("a", "three"), ("a", "four")] {
        site.dir(dir).write("m.md", text);
        assert!(!site.run(&format!("push {dir} URL --layout none")).log().contains("ERROR"));
    }
    let mut sheltered: Vec<_> =
        site.keys(".ckpt-sync/objects/found-").iter().map(|key| site.text(key)).collect();
    sheltered.sort();
    assert_eq!(sheltered, ["one", "two"]);
}

#[test]
fn a_side_file_that_can_have_no_key_or_a_strangers_that_is_refused_holds_nothing_back() {
    let site = Site::directory();
    let script =
        "echo 1 >t/eval; $BINARY flush t; rm t/eval; mkdir t/eval; echo 2 >t/eval/r.txt; echo 3 >t/later.txt";
    site.fails(&format!("publish t URL --layout coach -- {script}"), 14).said("cannot have its key");
    assert!(site.has("later.txt") && !site.has(".finished"));

    let site = Site::in_process();
    site.push([1]);
    site.put("archived.log", "theirs");
    site.proxy().spoil(Fault::Answer(403, "InvalidObjectState"), |seen| seen.is("GET", "archived.log"));
    site.run("publish other URL -- true").said("going on without");
    site.run("follow URL worker --exit-on-finished");
}

#[test]
fn a_record_that_is_spoiled_on_the_way_is_read_again() {
    let site = Site::in_process();
    site.dir("trainer").write("run.sh", "true");
    std::fs::set_permissions(site.dir("trainer").path("run.sh"), PermissionsExt::from_mode(0o755)).unwrap();
    site.push([1]);
    site.proxy().spoil_once(Fault::Corrupt, |seen| seen.method == "GET" && seen.key.contains("/side/"));
    assert_eq!(site.pulled().path("run.sh").metadata().unwrap().permissions().mode() & 0o777, 0o755);
}
