//! A trainer that saves faster than the link can carry.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use crate::harness::proxy::{Fault, Seen};
use crate::harness::trainer::{content, version_of};
use crate::harness::{MIB, Site, eventually, name, on_each_server};

on_each_server!(
    commits_keep_coming_from_a_trainer_that_keeps_only_its_last_checkpoint,
    commits_keep_coming_from_a_trainer_that_rewrites_one_file,
);

fn slow_link(site: &Site, delay: Duration) {
    site.proxy().spoil(Fault::Delay(delay), |seen| seen.method == "PUT" && seen.bytes > 100_000);
}

fn each_commit(site: &Site) -> impl Iterator<Item = crate::harness::Dir> {
    site.listed("id").into_iter().map(|id| {
        site.run(&format!("pull URL {0} --checkpoint {0}", id.as_str().unwrap()));
        site.dir(id.as_str().unwrap())
    })
}

fn commits_keep_coming_from_a_trainer_that_keeps_only_its_last_checkpoint(site: Site) {
    slow_link(&site, Duration::from_millis(600));
    let (trainer, publisher, mut last) = (site.dir("trainer"), site.start("publish trainer URL").ready(), 0);
    trainer.save_as(0, "0", 200_000);
    eventually("four are committed", || {
        last += 1;
        trainer.save_as(last, &last.to_string(), 200_000);
        trainer.rotate_out(last - 1);
        std::thread::sleep(Duration::from_millis(60));
        publisher.log().matches("committed").count() >= 4
    });
    publisher.terminate();
    let found: Vec<_> = each_commit(&site).map(|dir| dir.current().unwrap()).collect();
    assert!(
        found.iter().all(|(number, version)| number.to_string() == *version) && (found.len() as u64) < last
    );
    assert_eq!(found[0].0, last);
}

fn commits_keep_coming_from_a_trainer_that_rewrites_one_file(site: Site) {
    slow_link(&site, Duration::from_millis(1500));
    let (trainer, publisher, mut last) =
        (site.dir("trainer"), site.start("publish trainer URL --settle 100ms --keep 100").ready(), 0);
    eventually("three are committed", || {
        last += 1;
        trainer.write("last.ckpt", content(&last.to_string(), 9 * MIB));
        std::thread::sleep(Duration::from_millis(600));
        publisher.log().matches("committed").count() >= 3
    });
    publisher.terminate().said("discarding the upload");
    let found: Vec<_> =
        each_commit(&site).map(|dir| version_of(&dir.read("last.ckpt").unwrap()).unwrap()).collect();
    assert!(found.len() >= 3 && found[0] == last.to_string(), "{found:?}");
    assert_eq!(site.get("last.ckpt"), trainer.read("last.ckpt"));
}

#[test]
fn a_file_that_changes_faster_than_it_can_be_copied_raises_the_alarm() {
    let site = Site::directory();
    let (trainer, publisher) =
        (site.dir("trainer"), site.start("publish trainer URL --alarm-after 1s --lease-ttl 1s").ready());
    trainer.write("last.ckpt", content("first", MIB));
    eventually("status shows the alarm", || {
        let status = site.start("status URL --json");
        let (mut status, mut churn) =
            (status, File::options().append(true).open(trainer.path("last.ckpt")).unwrap());
        while status.is_running() {
            churn.write_all(b"more").unwrap();
            std::thread::sleep(Duration::from_millis(1));
        }
        status.json()["alarm"]
            .as_str()
            .is_some_and(|alarm| alarm.contains("incomplete") || alarm.contains("changing"))
    });
    publisher
        .await_log("work is not reaching the bucket")
        .await_log("committed")
        .await_log("the alarm is over");
}

#[test]
fn uploads_that_keep_losing_to_rewrites_raise_the_alarm_when_there_is_no_room_to_copy() {
    let site = Site::in_process();
    let (trainer, publisher) =
        (site.dir("trainer"), site.start("publish trainer URL --settle 0s --spool-limit 1KiB").ready());
    let path = trainer.path("last.ckpt");
    site.proxy().rule(move |seen| {
        if seen.method == "PUT" && seen.key.contains("blob-") {
            File::options()
                .write(true)
                .open(&path)
                .unwrap()
                .write_all_at(&fastrand::u64(..).to_le_bytes(), 0)
                .unwrap();
        }
        Fault::None
    });
    trainer.write("last.ckpt", content("first", MIB));
    publisher.await_log("faster than they can be uploaded or copied").said("--spool-limit");
    assert!(!site.has("last.ckpt"));
}

#[test]
fn the_lock_is_absent_often_enough_for_a_reader_that_polls_each_second() {
    let site = Site::in_process();
    let (trainer, _publisher) = (site.dir("trainer"), site.start("publish trainer URL").ready());
    let (gaps, mut lifted, mut number) = (std::sync::mpsc::channel(), None::<std::time::Instant>, 0);
    // Each upload finds the next checkpoint waiting, for ever.
    let (saver, found) = (trainer.clone(), gaps.0);
    site.proxy().rule(move |seen: &Seen| {
        if seen.is("DELETE", "/.lock") {
            lifted = Some(std::time::Instant::now());
        } else if seen.is("PUT", "/.lock") {
            let _ = found.send(lifted.map_or(Duration::ZERO, |lifted| lifted.elapsed()));
            number += 1;
            saver.save(number);
            return Fault::Delay(Duration::from_millis(300));
        }
        Fault::None
    });
    trainer.save(0);
    let gaps = std::iter::repeat_with(|| gaps.1.recv_timeout(Duration::from_secs(90)).unwrap());
    assert!(gaps.take(25).any(|gap| gap > Duration::from_secs(1)));
    assert!(site.has(&format!("{}.index", name(1))));
}
