//! What a starting publisher does to its directory.

use crate::harness::proxy::Fault;
use crate::harness::trainer::content;
use crate::harness::{STATE, Site, name};

fn half_a_save(site: &Site, number: u64) -> String {
    let path = format!("{}.index", name(number));
    site.dir("trainer").write(&path, "half");
    path
}

#[test]
fn a_sidecar_that_restarts_beside_its_trainer_changes_nothing() {
    let site = Site::directory();
    let trainer = site.push([1]);
    drop(site.start("publish trainer URL --lease-ttl 10m").ready());
    trainer.rotate_out(1);
    half_a_save(&site, 2);
    trainer.write(STATE, "");
    let before = trainer.describe();
    let _publisher = site.start("publish trainer URL --lease-ttl 10m").ready();
    assert!(trainer.describe() == before);
    trainer.save(2);
    site.run("wait URL --for file:2_Step-200.ckpt.meta");
}

#[test]
fn after_a_reboot_complete_work_is_published_and_half_a_save_is_moved_aside() {
    let site = Site::directory();
    let trainer = site.push([1]);
    drop(site.start("publish trainer URL").ready());
    trainer.save(2);
    let half = half_a_save(&site, 3);
    trainer.write(".lock", "");
    site.reboot("trainer");
    let _publisher = site.start("publish trainer URL").ready();
    assert_eq!(trainer.aside(), [".lock".to_owned(), half]);
    site.run("flush trainer");
    assert_eq!((site.steps(), trainer.current()), (vec![2, 1], Some((2, "first".into()))));
}

#[test]
fn a_directory_that_has_fallen_behind_is_restored_unless_its_trainer_may_be_running() {
    let site = Site::directory();
    let trainer = site.push([1]);
    site.start("publish trainer URL").ready().terminate();
    let elsewhere = site.start("publish elsewhere URL").ready();
    site.dir("elsewhere").save(2);
    elsewhere.terminate();
    site.fails("publish trainer URL", 2).said("--prefer bucket");
    site.reboot("trainer");
    let _publisher = site.start("publish trainer URL").ready();
    assert_eq!((trainer.current(), trainer.version(1)), (Some((2, "first".into())), Ok("first".into())));
}

#[test]
fn when_both_sides_have_advanced_the_user_chooses_and_loses_nothing() {
    for (side, winner) in [("local", (3, "here")), ("bucket", (2, "there"))] {
        let site = Site::directory();
        let trainer = site.push([1]);
        let elsewhere = site.start("publish elsewhere URL").ready();
        site.dir("elsewhere").save_as(2, "there", 1000);
        elsewhere.terminate();
        trainer.save_as(3, "here", 1000);
        let before = trainer.describe();
        site.fails("publish trainer URL -- touch started", 2)
            .said("both have advanced")
            .said("--prefer local");
        assert!(trainer.describe() == before && !site.dir("").has("started"));
        site.run(&format!("publish trainer URL --prefer {side} -- true"));
        let winner = Some((winner.0, winner.1.to_owned()));
        assert_eq!((trainer.current(), site.plain()), (winner.clone(), winner));
        assert!(site.steps().contains(&2));
        assert_eq!(trainer.aside().contains(&format!("{}.index", name(3))), side == "bucket");
    }
}

#[test]
fn a_restore_waits_while_something_is_writing() {
    let site = Site::directory();
    site.push([5]);
    site.dir("busy").write("1_Step-1.ckpt.index", "");
    let open =
        std::fs::File::options().append(true).open(site.dir("busy").path("1_Step-1.ckpt.index")).unwrap();
    let publisher = site.start("publish busy URL");
    publisher.await_log("something is writing there");
    assert_eq!(site.dir("busy").names(), ["1_Step-1.ckpt.index"]);
    drop(open);
    let _publisher = publisher.ready();
    assert_eq!(site.dir("busy").current(), Some((5, "first".into())));
}

#[test]
fn a_damaged_newest_commit_falls_back_loudly_and_none_whole_holds_the_trainer_back() {
    let site = Site::directory();
    site.push(1..=3);
    site.put(&format!("{}.index", name(3)), content("wrong", 100));
    site.delete(&format!("{}.meta", name(2)));
    site.fails("pull URL worker", 12).said("SHA-256");
    assert!(site.dir("worker").names().is_empty());
    site.run("publish second URL -- true").said("falling back to \"1_Step-100.ckpt\"");
    assert_eq!(
        (site.dir("second").current(), site.plain()),
        (Some((1, "first".into())), Some((1, "first".into())))
    );
    assert_eq!(site.listed("standing"), ["damaged", "damaged", "regular"]);
    site.dir("second").save_as(2, "second", 1000);
    site.run("push second URL");
    assert_eq!(site.pulled().current(), Some((2, "second".into())));

    site.keys(".ckpt-sync/manifests/").iter().for_each(|key| site.delete(key));
    site.fails("publish third URL -- touch started", 12).said("no commit").said("ckpt-sync reset");
    assert!(!site.dir("").has("started"));
}

#[test]
fn a_lost_object_is_uploaded_again_from_the_trainers_disk() {
    let site = Site::directory();
    site.push([1]);
    site.delete(&format!("{}.index", name(1)));
    site.fails("verify URL", 12);
    site.run("push trainer URL");
    site.run("verify URL");
    assert_eq!(site.plain(), Some((1, "first".into())));
}

#[test]
fn after_a_reset_the_run_starts_from_nothing_and_can_still_go_back() {
    let site = Site::directory();
    let trainer = site.push([1, 2]);
    let (worker, _follower) = (site.dir("worker"), site.start("follow URL worker").ready());
    let old = site.listed("id")[1].as_str().unwrap().to_owned();
    site.run("reset URL");
    site.fails("pull URL nowhere", 10);
    assert!(!site.has(STATE) && !site.has(".ready") && site.steps().is_empty());
    assert_eq!(
        site.run("publish trainer URL -- ls trainer; echo \"[$CKPT_SYNC_RESUME_FROM]\"").out(),
        "[]\n"
    );
    trainer.save_as(1, "anew", 1000);
    site.run("push trainer URL");
    worker.await_checkpoint(1);
    assert_eq!(
        (site.steps(), worker.version(1), site.plain()),
        (vec![1], Ok("anew".into()), Some((1, "anew".into())))
    );
    // That version has been stored anew to free its name, and still answers to its first id.
    site.run(&format!("rollback URL {old}"));
    assert_eq!(site.plain(), Some((1, "first".into())));
    site.run(&format!("rollback URL {}", name(2)));
    assert_eq!(site.plain(), Some((2, "first".into())));
    assert_eq!(site.run("verify URL --json").json()["commits"].as_array().unwrap().len(), 3);
}

#[test]
fn a_pulled_finished_marker_does_not_finish_another_run() {
    let site = Site::directory();
    site.push([1]);
    site.run("publish trainer URL -- true");
    site.run("pull URL copy");
    assert!(site.dir("copy").has(".finished"));
    site.run(&format!("push copy {}-2", site.url));
    assert!(site.dir("store-2").has(STATE) && !site.dir("store-2").has(".finished"));
}

#[test]
fn a_copied_checkpoint_whose_state_file_came_first_is_resumed_and_published() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    trainer.save(1);
    std::thread::sleep(std::time::Duration::from_millis(20));
    trainer.write(&format!("{}.meta", name(1)), content("first", 100));
    site.fails("publish trainer URL -- exit 3", 3).said("taking that for a copy");
    assert_eq!((site.plain(), trainer.aside()), (Some((1, "first".into())), vec![]));
}

#[test]
fn a_snapshot_that_was_seen_whole_beside_an_open_log_survives_a_crash() {
    let site = Site::in_process();
    let trainer = site.dir("trainer");
    trainer.write("w.pt", content("first", 2000));
    site.run("push trainer URL");
    let publisher = site.start("publish trainer URL").ready();
    site.proxy().spoil(Fault::Silence, |seen| seen.key.contains("blob-"));
    site.proxy().take();
    let log = std::fs::File::create(trainer.path("train.log")).unwrap();
    trainer.write("w.pt", content("second", 2000));
    site.proxy().await_request(|seen| seen.key.contains("blob-"));
    drop((publisher, log));
    site.proxy().heal();
    site.run("publish trainer URL -- true");
    assert_eq!((site.get("w.pt"), trainer.aside()), (Some(content("second", 2000)), vec![]));
}

#[test]
fn earlier_checkpoints_go_up_whatever_the_pointer_lists_and_whatever_an_abandoned_run_had() {
    let site = Site::directory();
    for run in ["old", "new"] {
        let dir = site.dir(run);
        (1..=3).for_each(|step| dir.write_files(&format!("cp-000{step}.ckpt"), run, 10));
        dir.write("checkpoint", "model_checkpoint_path: \"cp-0003.ckpt\"\n");
        site.run("reset URL");
        site.run(&format!("publish {run} URL -- true"));
        assert_eq!((site.steps(), dir.aside()), (vec![3, 2, 1], vec![]));
        assert_eq!(site.get("cp-0002.ckpt.index"), Some(content(run, 100)));
    }
}

#[test]
fn pretrained_weights_in_the_directory_stay_where_they_are() {
    let site = Site::directory();
    for dir in ["trainer", "trainer", "elsewhere"] {
        site.dir(dir).write_files("bert_model.ckpt", "pretrained", 10);
        let save = format!(
            "echo w >{dir}/ckpt-1.weights; echo 'model_checkpoint_path: \"ckpt-1\"' >{dir}/checkpoint"
        );
        site.run(&format!("publish {dir} URL -- test -e {dir}/bert_model.ckpt.index && {save}"));
        assert!(site.dir(dir).aside().is_empty());
    }
}

#[test]
fn with_nothing_in_the_bucket_a_torn_save_falls_back_to_the_one_before_it_on_disk() {
    let site = Site::directory();
    drop(site.start("publish trainer URL").ready());
    let trainer = site.dir("trainer");
    (1..=2).for_each(|number| trainer.save(number));
    std::thread::sleep(std::time::Duration::from_millis(20));
    half_a_save(&site, 2);
    assert!(site.run("publish trainer URL -- echo $CKPT_SYNC_RESUME_FROM").out().contains(&name(1)));
    assert_eq!([trainer.current(), site.plain()], [(); 2].map(|()| Some((1, "first".into()))));
}
