//! Whatever is on the disk and would not come back shows in `status`, the alarm, the metrics, `flush`, `.finished` and the
//! exit code alike, and what can be repaired is.

use std::os::unix::fs::symlink;
use std::process::Command;

use crate::harness::proxy::{Fault, Gate};
use crate::harness::saves::save;
use crate::harness::weights::safetensors;
use crate::harness::{Dir, Process, Site, eventually};

/// The causes that `status` lists. It is safe exactly if there are none.
fn causes(site: &Site) -> Vec<String> {
    let status = site.status();
    let items = status["not_safe"].as_array().unwrap();
    assert!(items.is_empty() || status["safe"] == false);
    items.iter().map(|item| item["cause"].as_str().unwrap().into()).collect()
}

/// Root reads every file, whatever its mode, unless it gives up these capabilities.
fn without_roots_reach(site: &Site, command: Command) -> Command {
    if !nix::unistd::geteuid().is_root() {
        return command;
    }
    let mut limited = site.program("setpriv");
    limited.arg("--bounding-set=-dac_override,-dac_read_search").arg(command.get_program());
    limited
        .args(command.get_args())
        .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    limited
}

#[test]
fn each_cause_shows_everywhere_and_outlives_the_publisher() {
    type Spoil = fn(&Dir);
    let troubles: [(&str, &str, Spoil); 4] = [
        ("unreadable", "final", |dir| {
            dir.write("final/model.safetensors", safetensors(1));
            dir.set_mode("final/model.safetensors", 0);
        }),
        ("incomplete", "model.safetensors", |dir| dir.write("model.safetensors", &safetensors(1)[..300])),
        ("older_than_head", "checkpoint-2", |dir| save(dir, 2, None)),
        ("link", "elsewhere", |dir| {
            dir.write("../disk/model.safetensors", safetensors(1));
            symlink("../disk", dir.path("elsewhere")).unwrap();
        }),
    ];
    for (cause, name, spoil) in troubles {
        let site = Site::directory();
        let trainer = site.dir("trainer");
        let line = "publish trainer URL --alarm-after 300ms --lease-ttl 1s --listen 127.0.0.1:0";
        let command = site.command(&format!("{line} -- until test -e end; do sleep 0.05; done"));
        let publisher = Process::start(without_roots_reach(&site, command)).ready();
        save(&trainer, 5, None);
        site.run("flush trainer");
        eventually("all is safe", || {
            site.status()["safe"] == true && publisher.metric("not_safe", "") == Some(0.0)
        });
        spoil(&trainer);
        site.fails("flush trainer", 14).said(name);
        eventually("the alarm names it", || {
            site.status()["alarm"].as_str().is_some_and(|why| why.contains(name))
        });
        assert_eq!(publisher.metric("not_safe", ""), Some(1.0), "{cause}");
        site.dir("").write("end", "");
        publisher.exits(14).said(name);
        assert!(!site.has(".finished"), "{cause}");
        assert_eq!(causes(&site), [cause]);
        assert!(site.run("status URL").out().contains("ONLY"));
    }
}

#[test]
fn a_save_is_not_safe_while_it_uploads() {
    let (site, gate) = (Site::in_process(), Gate::new());
    let (trainer, _publisher) = (site.dir("trainer"), site.start("publish trainer URL").ready());
    save(&trainer, 1, None);
    site.run("flush trainer");
    site.proxy().spoil(Fault::Hold(gate.clone()), |seen| seen.is("PUT", "checkpoint-2/model.safetensors"));
    save(&trainer, 2, None);
    site.proxy().await_request(|seen| seen.is("PUT", "checkpoint-2/model.safetensors"));
    eventually("status shows it", || causes(&site) == ["uploading"]);
    gate.cancel();
    site.run("flush trainer");
    assert_eq!(site.status()["safe"], true);
}

#[test]
fn finished_waits_for_a_child_that_saves_after_the_command_has_exited() {
    let site = Site::directory();
    save(&site.dir("trainer"), 1, None);
    save(&site.dir("later"), 2, None);
    site.run("publish trainer URL -- (sleep 2; cp -r later/checkpoint-2 trainer/) & exit 0");
    assert!(site.has(".finished"));
    assert_eq!(site.steps(), [2, 1]);
}

#[test]
fn an_emptied_prefix_is_filled_again_from_the_disk() {
    let site = Site::directory();
    let (trainer, publisher) =
        (site.dir("trainer"), site.start("publish trainer URL --lease-ttl 2s").ready());
    for (name, text) in [("train.log", "1\n"), ("cursor.json", "1")] {
        trainer.write(name, text);
    }
    trainer.write("final/model.safetensors", safetensors(1));
    save(&trainer, 1, None);
    site.run("flush trainer");
    std::fs::rename(site.dir("store").0, site.dir("gone").0).unwrap();
    site.run("flush trainer");
    publisher.terminate();
    site.run("verify URL");
    assert_eq!(site.pulled().names(), trainer.names());
}

#[test]
fn a_damaged_commit_is_not_safe_until_the_files_on_the_disk_have_repaired_it() {
    let (site, key) = (Site::directory(), "checkpoint-1/model.safetensors");
    save(&site.dir("trainer"), 1, None);
    site.run("push trainer URL");
    let mut spoiled = site.get(key).unwrap();
    *spoiled.last_mut().unwrap() ^= 1;
    site.put(key, spoiled);
    site.fails("verify URL", 12);
    assert_eq!(causes(&site), ["damaged"]);
    site.run("push trainer URL");
    site.run("verify URL");
    assert_eq!(site.status()["safe"], true);

    let site = Site::directory();
    save(&site.dir("trainer"), 1, None);
    site.run("push trainer URL");
    site.delete(key);
    assert_eq!(causes(&site), ["damaged"]);
    site.run("push trainer URL");
    assert!(site.pulled().read(key) == site.dir("trainer").read(key));
}

#[test]
fn checkpoints_that_are_linked_to_another_disk_are_published_and_restored() {
    let (site, disk) = (Site::directory(), tempfile::tempdir_in("/dev/shm").unwrap());
    let (trainer, scratch) = (site.dir("trainer"), Dir(disk.path().join("scratch")));
    let publisher = site.start("publish trainer URL").ready();
    save(&scratch, 1, None);
    symlink(scratch.path("checkpoint-1"), trainer.path("checkpoint-1")).unwrap();
    site.run("flush trainer");
    publisher.terminate();
    assert_eq!(site.pulled().names(), scratch.names());

    let site = Site::directory();
    let link = |dir: &str| {
        let folder = Dir(disk.path().join(dir));
        for made in [&folder, &site.dir(dir)] {
            std::fs::create_dir(&made.0).unwrap();
        }
        symlink(&folder.0, site.dir(dir).path("checkpoints")).unwrap();
        folder
    };
    let (first, second) = (link("first"), link("second"));
    save(&first, 1, None);
    site.run("push first URL");
    site.run("publish second URL -- true");
    assert_eq!(second.names(), first.names());
    assert!(site.dir("second").path("checkpoints").is_symlink());
}

#[test]
fn a_link_to_a_dataset_or_a_pretrained_model_is_not_followed() {
    let site = Site::directory();
    let (trainer, outside) = (site.dir("trainer"), site.dir("outside"));
    save(&outside, 7, None);
    save(&trainer, 1, None);
    symlink(outside.path("checkpoint-7"), trainer.path("pretrained")).unwrap();
    symlink(&outside.0, trainer.path("data")).unwrap();
    site.run("push trainer URL");
    let keys = site.plain_keys();
    assert!(keys.iter().all(|key| key.starts_with("checkpoint-1/") || key == ".ready"), "{keys:?}");
    assert_eq!(site.status()["safe"], true);
}

#[test]
fn the_write_that_commits_one_save_lists_the_next_that_waits() {
    let site = Site::in_process();
    let (trainer, gate) = (site.dir("trainer"), Gate::new());
    let publisher = site.start("publish trainer URL").ready();
    site.proxy().spoil_once(Fault::Hold(gate.clone()), |seen| seen.is("PUT", "checkpoint-1/optimizer.pt"));
    save(&trainer, 1, None);
    site.proxy().await_request(|seen| seen.is("PUT", "checkpoint-1/optimizer.pt"));
    save(&trainer, 2, None);
    std::thread::sleep(std::time::Duration::from_secs(1));
    // The publisher gets no further than the commit.
    site.proxy().spoil(Fault::Silence, |seen| seen.is("DELETE", "/.lock"));
    gate.cancel();
    eventually("the first is committed", || site.status()["step"] == 1);
    drop(publisher);
    assert_eq!(site.status()["not_safe"][0]["name"], "checkpoint-2");
}
