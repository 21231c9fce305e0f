//! The disk is the trainer's: what fits or works there without us does so with us.

use std::fs;
use std::io::Write;

use crate::harness::proxy::{Fault, Gate};
use crate::harness::trainer::content;
use crate::harness::{Dir, MIB, Process, Site, eventually, name, saves};

/// A disk of 20 MiB at `small`, in a mount namespace that lives as long as the value.
struct SmallDisk {
    holder: Process,
    trainer: Dir,
}

impl SmallDisk {
    fn of(site: &Site) -> Self {
        fs::create_dir(site.dir("small").0).unwrap();
        let mut command = site.program("unshare");
        let script = "mount -t tmpfs -o size=20m tmpfs small && echo $$ && exec sleep 1000";
        command.args(["--map-root-user", "--mount", "sh", "-c", script]);
        let holder = Process::start(command);
        eventually("it is mounted", || holder.out().ends_with('\n'));
        Self { trainer: Dir(format!("/proc/{}/cwd/small", holder.out().trim()).into()), holder }
    }

    /// `line` is as for `Site::start`.
    fn start(&self, site: &Site, line: &str) -> Process {
        let (inner, mut command) = (site.command(line), site.program("nsenter"));
        command.args([
            "--target",
            self.holder.out().trim(),
            "--user",
            "--mount",
            "--wd",
            "--preserve-credentials",
        ]);
        command.arg(inner.get_program()).args(inner.get_args());
        Process::start(command)
    }

    fn free_mib(&self) -> usize {
        let disk = nix::sys::statvfs::statvfs(&self.trainer.0).unwrap();
        (disk.blocks_available() * disk.fragment_size()) as usize / MIB
    }
}

#[test]
#[ignore = "needs user and mount namespaces"]
fn a_checkpoint_that_the_trainer_deletes_during_its_upload_frees_its_room() {
    let site = Site::in_process();
    let disk = SmallDisk::of(&site);
    let _publisher = disk.start(&site, "publish small URL").ready();
    site.proxy().spoil(Fault::Silence, |seen| seen.is("PUT", &format!("{}.meta", name(1))));
    disk.trainer.save_as(1, "first", 8 * MIB);
    site.proxy().await_request(|seen| seen.is("PUT", ".meta"));
    for number in 2..5 {
        disk.trainer.save_as(number, "first", 8 * MIB);
        disk.trainer.rotate_out(number - 1);
        eventually("there is room for the next save", || disk.free_mib() > 8);
    }
}

#[test]
#[ignore = "needs user and mount namespaces"]
fn the_upload_of_a_growing_log_takes_no_room() {
    let site = Site::in_process();
    let disk = SmallDisk::of(&site);
    disk.trainer.save(1);
    disk.trainer.write("train.log", content("first", 9 * MIB));
    let _log = fs::File::options().append(true).open(disk.trainer.path("train.log")).unwrap();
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
    disk.trainer.save(1);
    disk.trainer.write("train.log", &lines);
    let mut log = fs::File::options().append(true).open(disk.trainer.path("train.log")).unwrap();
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
        disk.trainer.save(1);
        if was_published_before {
            disk.start(&site, "push small URL").exits(0);
        }
        disk.trainer.save(2);
        fs::write(disk.trainer.path(&format!("{}.index", name(3))), vec![1; 30 * MIB]).unwrap_err();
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
