//! Sequences that break a promise in a plausible implementation. Two more are in `detection`
//! (`auto_waits_for_weights…`) and `fast_trainer` (`the_lock_is_absent…`).

use nix::sys::signal::Signal;

use crate::harness::proxy::{Fault, Gate, Seen};
use crate::harness::trainer::content;
use crate::harness::{STATE, Site, eventually, name, on_each_server};

on_each_server!(
    a_late_delete_does_not_damage_the_same_step_saved_again,
    a_death_between_plain_copies_leaves_no_state_file_naming_a_mixture,
    the_new_pod_resumes_from_the_upload_that_was_under_way,
    a_file_pruned_during_its_download_is_no_damage,
);

fn a_late_delete_does_not_damage_the_same_step_saved_again(site: Site) {
    site.push([4, 5]);
    site.run(&format!("rollback URL {}", name(4)));
    let (gate, is_late) = (Gate::new(), |seen: &Seen| seen.method == "DELETE" && seen.key.contains(&name(5)));
    site.proxy().spoil(Fault::Hold(gate.clone()), is_late);
    let old = site.start("prune URL --keep-abandoned 0s --grace 0s --lease-ttl 1s");
    eventually("the deletes are on their way", || site.proxy().count(is_late) == 3);
    old.signal(Signal::SIGSTOP);
    site.proxy().heal();

    let new = site.start("publish b URL --grace 0s").ready();
    eventually("the old step is forgotten", || {
        !String::from_utf8(site.get(".ckpt-sync/head").unwrap()).unwrap().contains(&name(5))
    });
    site.dir("b").save_as(5, "second", 1000);
    site.run("flush b");
    gate.cancel();
    eventually("the deletes land", || site.keys(&name(5)).is_empty());
    assert_eq!(site.pulled().current(), Some((5, "second".into())));
    new.terminate();
    assert_eq!(site.plain(), Some((5, "second".into())));
}

fn a_death_between_plain_copies_leaves_no_state_file_naming_a_mixture(site: Site) {
    let (trainer, extra) = (site.push([1]), format!("{}.srs", name(2)));
    trainer.write(&extra, "only in the first version");
    site.push([2]);
    trainer.remove(&extra);
    trainer.save_as(2, "second", 1000);
    let is_copy = |seen: &Seen| seen.is("PUT", ".meta");
    site.proxy().take();
    site.proxy().spoil(Fault::Silence, is_copy);
    let publisher = site.start("publish trainer URL");
    eventually("one copy has landed", || {
        site.get(&format!("{}.index", name(2))) == Some(content("second", 100))
    });
    drop(publisher);
    site.proxy().heal();
    assert!(site.has(".lock") && !site.has(STATE));
    assert_eq!(site.pulled().current(), Some((2, "second".into())));
    site.start("publish trainer URL").ready().terminate();
    assert_eq!(site.plain(), Some((2, "second".into())));
    assert!(!site.has(".lock") && !site.has(&extra));
}

fn the_new_pod_resumes_from_the_upload_that_was_under_way(site: Site) {
    let (old_dir, gate) = (site.push([5]), Gate::new());
    let old = site.start("publish trainer URL").ready();
    site.proxy().spoil(Fault::Hold(gate.clone()), |seen| seen.method == "PUT" && seen.key.contains(&name(6)));
    old_dir.save(6);
    let new = site.start("publish new URL -- cat new/.coach_checkpoint");
    site.proxy().await_request(|seen| seen.method == "GET" && seen.key.contains(&name(5)));
    assert!(!site.dir("new").has(STATE), "while it waits it only stages");
    old.signal(Signal::SIGTERM);
    gate.cancel();
    old.exits(0);
    assert_eq!(new.exits(0).out(), name(6));
}

fn a_file_pruned_during_its_download_is_no_damage(site: Site) {
    let (trainer, gate) = (site.push([1]), Gate::new());
    let is_download = |seen: &Seen| seen.is("GET", &format!("{}.index", name(1)));
    site.proxy().spoil(Fault::Hold(gate.clone()), is_download);
    let (follower, pull) = (site.start("follow URL worker"), site.start("pull URL once"));
    eventually("both are downloading", || site.proxy().count(is_download) == 2);
    trainer.save(2);
    site.run("push trainer URL --keep 1 --grace 0s");
    assert!(site.keys(&name(1)).is_empty());
    gate.cancel();
    site.dir("worker").await_checkpoint(2);
    assert!(!pull.exits(0).log().contains("damaged") && !follower.log().contains("damaged"));
    assert_eq!(site.dir("once").current(), Some((2, "first".into())));
}

#[test]
fn a_trainer_that_did_not_resume_replaces_nothing_and_halts_pruning() {
    let site = Site::directory();
    let trainer = site.push([5, 90]);
    let publisher = site.start("publish trainer URL --lease-ttl 1s --keep 2 --grace 0s").ready();
    for number in [5, 6, 7] {
        trainer.save_as(number, "from scratch", 1000);
        site.fails("flush trainer", 14).said("ckpt-sync rollback");
    }
    publisher.await_log("ckpt-sync reset");
    eventually("status shows the alarm", || {
        site.status()["alarm"].as_str().is_some_and(|alarm| alarm.contains("rollback"))
    });
    assert_eq!(site.steps(), [90, 7, 6, 5, 5]);
    assert_eq!(
        (site.plain(), site.pulled().current()),
        (Some((90, "first".into())), Some((90, "first".into())))
    );
    assert_eq!(site.get(&format!("{}.index", name(5))), Some(content("first", 100)));
    publisher.signal(Signal::SIGTERM);
    publisher.exits(14);
    site.run(&format!("rollback URL {}", name(7)));
    assert_eq!(site.plain(), Some((7, "from scratch".into())));
    assert!(site.status()["alarm"].is_null());
}

#[test]
fn what_rotation_leaves_of_a_commit_is_no_new_save() {
    let site = Site::directory();
    let (trainer, ids) = (site.push([1]), site.listed("id"));
    let _publisher = site.start("publish trainer URL").ready();
    trainer.remove(&format!("{}.meta", name(1)));
    site.run("flush trainer");
    assert_eq!((site.listed("id"), site.plain()), (ids, Some((1, "first".into()))));

    let (site, files) = (Site::directory(), ["a.pt", "b.pt"]);
    files.iter().for_each(|path| site.dir("trainer").write(path, "weights"));
    site.run("push trainer URL");
    site.dir("trainer").remove("a.pt");
    site.run("push trainer URL");
    assert_eq!(site.pulled().names(), files);
}

#[test]
fn a_second_save_that_dies_under_the_old_marker_is_no_commit() {
    let site = Site::directory();
    let (trainer, ids) = (site.push([1]), site.listed("id"));
    let publisher = site.start("publish trainer URL").ready();
    std::thread::sleep(std::time::Duration::from_millis(20));
    trainer.write(&format!("{}.index", name(1)), content("second", 100));
    site.fails("flush trainer", 14).said("was written after");
    publisher.terminate();
    std::fs::remove_dir_all(trainer.path(".ckpt-sync")).unwrap();
    site.fails("push trainer URL", 14).said("was written after");
    assert_eq!(site.listed("id"), ids);
    site.run("publish trainer URL -- true");
    assert_eq!(
        (trainer.current(), trainer.aside().contains(&format!("{}.index", name(1)))),
        (Some((1, "first".into())), true)
    );
}

#[test]
fn no_snapshot_is_taken_after_the_command_is_killed() {
    let site = Site::directory();
    let save = |version: &str| format!("echo {version} >trainer/w.pt; echo {version} >trainer/w.json");
    site.fails(
        &format!(
            "publish trainer URL -- {}; $BINARY flush trainer; echo two >trainer/w.pt; kill -KILL $$",
            save("one")
        ),
        137,
    )
    .said("has not written a file like \"w.json\"");
    assert_eq!(site.pulled().text("w.pt"), "one\n");
    assert_eq!(site.run("publish trainer URL -- cat trainer/w.pt trainer/w.json").out(), "one\none\n");
    assert_eq!((site.confirmed("id").len(), site.dir("trainer").aside()), (1, vec!["w.pt".to_owned()]));
}

#[test]
fn after_a_rollback_later_steps_are_moved_aside_and_never_uploaded_again() {
    let site = Site::directory();
    let (worker, _follower) = (site.dir("worker"), site.start("follow URL worker"));
    for number in [40, 45, 50] {
        site.push([number]);
        worker.await_checkpoint(number);
    }
    site.run(&format!("rollback URL {}", name(40)));
    site.fails("push trainer URL", 2).said("rollback");
    let (trainer, _publisher) = (site.dir("trainer"), site.start("publish trainer URL").ready());
    site.run("flush trainer");
    eventually("the worker goes back", || worker.names().len() == 4);
    for dir in [&trainer, &worker] {
        assert_eq!((dir.current(), dir.names().len()), (Some((40, "first".into())), 4));
    }
    assert!([45, 50].iter().all(|number| trainer.aside().contains(&format!("{}.index", name(*number)))));
    assert_eq!(worker.aside(), [""; 0]);
    trainer.save_as(50, "second", 1000);
    site.run("flush trainer");
    assert_eq!((site.steps(), site.plain()), (vec![50, 40], Some((50, "second".into()))));
    site.run("verify URL");
}

#[test]
fn the_trainers_lock_and_tensorflows_state_file_never_travel_from_a_coach_directory() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    trainer.write("checkpoint", format!("model_checkpoint_path: \"/trainer/{}\"\n", name(1)));
    trainer.save(1);
    std::thread::sleep(std::time::Duration::from_millis(20));
    trainer.write(".lock", "");
    site.run("push trainer URL");
    let worker = site.pulled();
    assert_eq!(worker.current(), Some((1, "first".into())));
    assert!(["checkpoint", ".lock"].iter().all(|path| !site.has(path) && !worker.has(path)));
}
