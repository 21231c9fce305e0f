//! The disk is the trainer's: what fits or works there without us does so with us.

use std::fs;
use std::io::Write;

use crate::harness::proxy::{Fault, Gate};
use crate::harness::small_disk::SmallDisk;
use crate::harness::trainer::content;
use crate::harness::{MIB, Site, eventually, name, saves};

#[test]
#[ignore = "needs user and mount namespaces"]
fn a_checkpoint_that_the_trainer_deletes_during_its_upload_frees_its_room() {
    let site = Site::in_process();
    let disk = SmallDisk::of(&site);
    let _publisher = disk.start(&site, "publish small URL").ready();
    site.proxy().spoil(Fault::Silence, |seen| seen.is("PUT", &format!("{}.meta", name(1))));
    disk.dir.save_as(1, "first", 8 * MIB);
    site.proxy().await_request(|seen| seen.is("PUT", ".meta"));
    for number in 2..5 {
        disk.dir.save_as(number, "first", 8 * MIB);
        disk.dir.rotate_out(number - 1);
        eventually("there is room for the next save", || disk.free_mib() > 8);
    }
}

#[test]
#[ignore = "needs user and mount namespaces"]
fn the_upload_of_a_growing_log_takes_no_room() {
    let site = Site::in_process();
    let disk = SmallDisk::of(&site);
    disk.dir.save(1);
    disk.dir.write("train.log", content("first", 9 * MIB));
    let _log = fs::File::options().append(true).open(disk.dir.path("train.log")).unwrap();
    site.proxy().spoil(Fault::Silence, |seen| seen.is("PUT", "train.log"));
    let _publisher = disk.start(&site, "publish small URL --side-interval 100ms").ready();
    site.proxy().await_request(|seen| seen.is("PUT", "train.log"));
    assert_eq!(disk.free_mib(), 10);
}

#[test]
#[ignore = "needs user and mount namespaces"]
fn a_log_that_is_larger_than_the_free_disk_travels_and_so_does_what_is_added() {
    let site = Site::in_process();
    let disk = SmallDisk::of(&site);
    let mut lines = content("first", 15 * MIB);
    disk.dir.save(1);
    disk.dir.write("train.log", &lines);
    let mut log = fs::File::options().append(true).open(disk.dir.path("train.log")).unwrap();
    let _publisher = disk.start(&site, "publish small URL --side-interval 100ms").ready();
    for _ in 0..2 {
        log.write_all(&content("more", MIB)).unwrap();
        lines.extend(content("more", MIB));
        eventually("the bucket has all of it", || site.get("train.log").as_ref() == Some(&lines));
    }
}

#[test]
#[ignore = "needs user and mount namespaces"]
fn the_last_whole_checkpoint_can_be_pushed_from_a_full_disk() {
    for was_published_before in [false, true] {
        let site = Site::directory();
        let disk = SmallDisk::of(&site);
        disk.dir.save(1);
        if was_published_before {
            disk.start(&site, "push small URL").exits(0);
        }
        disk.dir.save(2);
        fs::write(disk.dir.path(&format!("{}.index", name(3))), vec![1; 30 * MIB]).unwrap_err();
        disk.start(&site, "push small URL").exits(14).said("not everything is in the bucket");
        assert_eq!(site.plain(), Some((2, "first".into())));
    }
}

#[test]
#[ignore = "needs root, and bindfs"]
fn on_fuse_the_trainer_can_remove_a_checkpoint_that_is_being_uploaded_and_it_still_arrives() {
    let site = Site::in_process();
    let (bindfs, trainer, gate) = (site.mount_fuse("trainer"), site.dir("trainer"), Gate::new());
    let publisher = site.start("publish trainer URL --scan 200ms").ready();
    site.proxy().spoil(Fault::Hold(gate.clone()), |seen| seen.is("PUT", "/.lock"));
    saves::save(&trainer, 1, None);
    site.proxy().await_request(|seen| seen.is("PUT", "/.lock"));
    fs::remove_dir_all(trainer.path("checkpoint-1")).unwrap();
    gate.cancel();
    site.await_step(1);
    publisher.terminate();
    bindfs.terminate();
}
