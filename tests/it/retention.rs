//! What is deleted, when, and what never is.

use crate::harness::proxy::Fault;
use crate::harness::trainer::{SUFFIXES, content};
use crate::harness::{MIB, Site, eventually, name};

#[test]
fn each_rule_keeps_its_commits_and_says_so() {
    let site = Site::directory();
    let (trainer, publisher) =
        (site.dir("trainer"), site.start("publish trainer URL --keep 2 --keep-every 5 --grace 0s").ready());
    let strangers =
        ["notes.txt".to_owned(), format!("{}.review", name(1)), ".ckpt-sync/objects/someone-elses".into()];
    for number in 1..=13 {
        trainer.save(number);
        site.run("flush trainer");
        if number == 1 {
            strangers.iter().for_each(|key| site.put(key, "not ours"));
        } else if number == 3 {
            site.run(&format!("pin URL {}", name(3)));
        }
    }
    publisher.terminate();
    assert_eq!(site.steps(), [13, 12, 10, 5, 3]);
    let reasons: Vec<_> = site.listed("kept").iter().map(ToString::to_string).collect();
    assert_eq!(
        reasons,
        [r#"["newest","latest"]"#, r#"["latest"]"#, r#"["every"]"#, r#"["every"]"#, r#"["pinned"]"#]
    );

    site.run(&format!("unpin URL {}", name(3)));
    let before = site.keys("");
    assert_eq!(site.run("prune URL --dry-run --json").json()["removed"][0]["step"], 3);
    assert_eq!(
        site.run("prune URL --dry-run --json --keep-within 1h").json()["removed"],
        serde_json::json!([])
    );
    assert_eq!(site.keys(""), before);
    site.run("prune URL --grace 0s");
    assert_eq!(site.steps(), [13, 12, 10, 5]);
    assert_eq!(site.keys("").iter().filter(|key| key.ends_with(".index")).count(), 4);
    assert_eq!(site.keys(".ckpt-sync/manifests/").len(), 4);
    assert!(strangers.iter().all(|key| site.has(key)));
    site.run("verify URL");
}

#[test]
fn a_dropped_commit_stays_for_its_readers_through_the_grace_period() {
    let site = Site::directory();
    site.push([1]).save(2);
    site.run("push trainer URL --keep 1 --grace 1h");
    assert_eq!((site.steps(), site.keys(&name(1)).len()), (vec![2], 3));
    let _publisher = site.start("publish trainer URL --keep 1 --grace 1s").ready();
    eventually("it is deleted", || site.keys(&name(1)).is_empty());
}

#[test]
fn five_versions_of_a_fixed_name_stay_and_share_what_did_not_change() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    trainer.write("frozen.pt", content("frozen", 5000));
    for version in 1..=7 {
        trainer.write("last.ckpt", content(&version.to_string(), 5000));
        site.run("push trainer URL --grace 0s --settle 0s");
    }
    let ids = site.listed("id");
    assert_eq!((ids.len(), site.keys(".ckpt-sync/objects/").len()), (5, 6));
    site.run(&format!("rollback URL {}", ids[4].as_str().unwrap()));
    assert_eq!(
        (site.get("last.ckpt"), site.pulled().read("frozen.pt")),
        (Some(content("3", 5000)), trainer.read("frozen.pt"))
    );
}

#[test]
fn a_pinned_commit_survives_a_new_save_of_its_step() {
    let site = Site::directory();
    let trainer = site.push([1]);
    site.run("pin URL last");
    trainer.save_as(1, "second", 1000);
    site.run("push trainer URL --grace 0s");
    site.run(&format!("pull URL old --checkpoint {}", site.listed("id")[1].as_str().unwrap()));
    assert_eq!((site.dir("old").version(1), site.plain()), (Ok("first".into()), Some((1, "second".into()))));
}

#[test]
fn head_stays_small_however_many_commits_are_kept() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    (1..=60).for_each(|number| trainer.save_as(number, "first", 10));
    site.run("push trainer URL");
    assert_eq!(site.steps(), (1..=60).rev().collect::<Vec<_>>());
    assert!(site.get(".ckpt-sync/head").unwrap().len() < 5000);
    assert_eq!(site.keys(".ckpt-sync/manifests/page-").len(), 3);
    site.delete(&site.keys(".ckpt-sync/manifests/page-")[0]);
    site.fails("ls URL", 12).said("older commits");
    site.push([61]);
    assert_eq!(site.pulled().current(), Some((61, "first".into())));
}

#[test]
fn a_follower_keeps_three_and_deletes_nothing_that_a_worker_changed() {
    let site = Site::directory();
    let (worker, _follower) = (site.dir("worker"), site.start("follow URL worker --grace 0s"));
    let changed = format!("{}.meta", name(1));
    for number in 1..=6 {
        site.push([number]);
        worker.await_checkpoint(number);
        match number {
            2 => worker.write(&changed, "the worker's"),
            3 => worker.rotate_out(2),
            _ => {}
        }
    }
    eventually("the old ones are gone", || worker.names().len() == 3 * 3 + 2);
    assert!((4..=6).all(|number| worker.version(number).is_ok()) && worker.has(&changed));
}

#[test]
#[ignore = "needs MinIO"]
fn what_a_crashed_upload_left_is_collected() {
    let site = Site::minio();
    let (trainer, server) = (site.push([1]), site.server());
    // Without a key, MinIO lists the uploads of all its buckets, and so those of other tests.
    let key = format!("{}{}{}", site.prefix, name(2), SUFFIXES[0]);
    let list = server.client().list_multipart_uploads().bucket(server.bucket).prefix(key);
    let unfinished = || server.runtime.block_on(list.clone().send()).unwrap().uploads().len();
    site.proxy().spoil(Fault::Silence, |seen| seen.query.contains("partNumber=2"));
    trainer.save_as(2, "first", 9 * MIB);
    let publisher = site.start("publish trainer URL --lease-ttl 1s");
    eventually("the small files are up", || site.keys(&name(2)).len() == 2 && unfinished() == 1);
    drop(publisher);
    site.proxy().heal();
    let _next = site.start("publish elsewhere URL").ready();
    eventually("the leftovers are gone", || site.keys(".ckpt-sync/attempts/").is_empty());
    assert!(site.keys(&name(2)).is_empty() && !site.has(".lock") && unfinished() == 0);
    assert_eq!(site.plain(), Some((1, "first".into())));
}

#[test]
fn an_earlier_step_that_a_rule_keeps_goes_up_after_later_ones_were_pruned_and_pruned_ones_do_not() {
    let site = Site::directory();
    let (trainer, publisher) =
        (site.dir("trainer"), site.start("publish trainer URL --keep 1 --keep-every 5 --grace 0s").ready());
    for number in [6, 7] {
        trainer.save(number);
        site.run("flush trainer");
    }
    eventually("6 is pruned", || site.keys(&name(6)).is_empty());
    trainer.write_files(&name(5), "first", 10);
    trainer.save(8);
    publisher.terminate();
    site.run("push trainer URL");
    assert!(site.steps().contains(&5) && !site.steps().contains(&6), "{:?}", site.steps());
}

#[test]
fn prune_and_a_later_push_keep_to_the_grace_that_a_publisher_set() {
    let site = Site::directory();
    site.push([1]).save(2);
    site.run("publish trainer URL --keep 1 --grace 1h -- true");
    site.run("push trainer URL --keep 1");
    for line in ["prune URL --dry-run --json", "prune URL --json"] {
        let report = site.run(line).json();
        assert!(report["waiting"][0]["step"] == 1 && report["removed"] == serde_json::json!([]), "{report}");
    }
    assert!(site.has(&format!("{}.index", name(1))));
    site.run("prune URL --grace 0s");
    assert!(!site.has(&format!("{}.index", name(1))));
}

#[test]
fn deletes_that_empty_the_same_folders_of_a_directory_store_do_not_trip_each_other() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    for step in 1..=8 {
        (0..90).for_each(|file| trainer.write(&format!("checkpoint-{step}/d{}/f{file}", file / 3), "bytes"));
        crate::harness::saves::save(&trainer, step, None);
    }
    site.run("push trainer URL");
    site.run("prune URL --keep 1 --grace 0s");
    assert!(site.steps() == [8] && !site.dir("store").has("checkpoint-1"));
}
