//! Several runs of one known trainer in one folder.

use crate::harness::weights::{suited_to, torch_with};
use crate::harness::{Process, Site, eventually};

const NOT_RESUMED: &str = "is not after the newest commit";

/// A Lightning file holds the name of its run's best.
fn bytes(name: &str, step: u64, best: &str) -> Vec<u8> {
    let fields = [
        ("pytorch-lightning_version", "2.6"),
        ("optimizer_states", ""),
        ("last_model_path", "/run/last.ckpt"),
        ("best_model_path", best),
    ];
    if name.ends_with(".ckpt") { torch_with(step, &fields, 2) } else { suited_to(name, step) }
}

/// Saves these files at each step, for which `{}` stands, and flushes. The first of them is the best.
fn save(site: &Site, paths: &str, steps: impl IntoIterator<Item = u64>) {
    for step in steps {
        let paths = paths.replace("{}", &step.to_string());
        for path in paths.split(' ') {
            site.dir("trainer").write(path, bytes(path, step, paths.split(' ').next().unwrap()));
        }
        site.run("flush trainer");
    }
}

fn publish(site: &Site) -> Process {
    site.start("publish trainer URL --keep 1").ready()
}

/// Starts on an empty disk, and gives the files that are restored.
fn new_node(site: &Site, publisher: Process) -> (Process, Vec<String>) {
    let (log, dir) = (publisher.terminate().log(), site.dir("trainer"));
    assert!(!log.contains(NOT_RESUMED), "{log}");
    std::fs::remove_dir_all(&dir.0).unwrap();
    (publish(site), dir.names().into_iter().filter(|name| !dir.path(name).is_dir()).collect())
}

fn named(paths: &str, runs: [(&str, u64); 2]) -> Vec<String> {
    let all = runs.map(|(run, step)| paths.replace("RUN", run).replace("{}", &step.to_string())).join(" ");
    std::collections::BTreeSet::from_iter(all.split(' ').map(String::from)).into_iter().collect()
}

#[test]
fn each_run_is_kept_and_restored_by_itself_and_goes_on_after_a_restore() {
    for (paths, [first, second]) in [
        ("RUN_{}_steps.zip RUN_replay_buffer_{}_steps.pkl", ["dqn", "ppo"]),
        ("RUN_{}_steps.zip RUN_replay_buffer_{}_steps.pkl", ["ppo_rnn", "ppo"]),
        ("ppo_RUN_{}_steps.zip", ["lr0.003", "lr0.001"]),
        ("ppo_RUN_{}_steps.zip ppo_RUN_vecnormalize_{}_steps.pkl", ["1", "2"]),
        ("RUN-epoch={}-step={}.ckpt last.ckpt", ["resnet50", "resnet18"]),
        ("RUN-{}-state/model.safetensors RUN-{}-state/random_states_0.pkl", ["cat", "dog"]),
    ] {
        let site = Site::directory();
        let publisher = publish(&site);
        save(&site, &paths.replace("RUN", first), 1..=4);
        save(&site, &paths.replace("RUN", second), 1..=2);
        let (publisher, restored) = new_node(&site, publisher);
        assert_eq!(restored, named(paths, [(first, 4), (second, 2)]));
        if let Some(last) = site.dir("trainer").read("last.ckpt") {
            assert_eq!(last, bytes("last.ckpt", 2, "resnet18-epoch=2-step=2.ckpt"));
        }
        save(&site, &paths.replace("RUN", second), [3]);
        eventually("only the newest of each and the last restored are kept", || site.steps() == [4, 3, 2]);
        assert_eq!(new_node(&site, publisher).1, named(paths, [(first, 4), (second, 3)]));
    }
}

#[test]
fn a_last_ckpt_that_is_ahead_of_the_best_stays_with_its_run() {
    let site = &Site::directory();
    let publisher = publish(site);
    save(site, "vit-epoch={}.ckpt last.ckpt", [8, 9]);
    save(site, "mlp-epoch={}.ckpt last-v1.ckpt", [1]);
    for (last, step, best) in [("last-v1.ckpt", 2, "mlp-epoch=1.ckpt"), ("last.ckpt", 10, "vit-epoch=9.ckpt")]
    {
        site.dir("trainer").write(last, bytes(last, step, best));
        site.run("flush trainer");
    }
    let _publisher = new_node(site, publisher);
    assert_eq!(site.dir("trainer").read("last.ckpt"), Some(bytes("a.ckpt", 10, "vit-epoch=9.ckpt")));
    assert_eq!(site.dir("trainer").read("last-v1.ckpt"), Some(bytes("a.ckpt", 2, "mlp-epoch=1.ckpt")));
}

#[test]
fn two_callbacks_of_one_run_are_one_series() {
    let site = Site::directory();
    let publisher = publish(&site);
    for (step, name) in (1..).zip(["vit-epoch={}.ckpt", "hourly-epoch=0-step={}.ckpt"].repeat(2)) {
        save(&site, name, [step]);
    }
    assert_eq!(new_node(&site, publisher).1, ["hourly-epoch=0-step=4.ckpt", "last.ckpt"]);
    assert_eq!(site.steps(), [4]);
}

#[test]
fn so_are_saves_that_each_have_a_new_name_and_replace_the_one_before() {
    let site = Site::directory();
    let publisher = publish(&site);
    save(&site, "epoch={}-lr=0.00{}.ckpt", [1]);
    for step in [2, 3] {
        std::fs::remove_file(site.dir("trainer").path(&format!("epoch={0}-lr=0.00{0}.ckpt", step - 1)))
            .unwrap();
        save(&site, "epoch={}-lr=0.00{}.ckpt", [step]);
    }
    assert_eq!(new_node(&site, publisher).1, ["epoch=3-lr=0.003.ckpt", "last.ckpt"]);
}

#[test]
fn a_second_run_that_does_not_resume_raises_the_alarm() {
    let site = Site::directory();
    let publisher = publish(&site);
    save(&site, "dqn_{}_steps.zip", 7..=9);
    save(&site, "ppo_{}_steps.zip", 3..=4);
    let (publisher, _) = new_node(&site, publisher);
    site.dir("trainer").write("ppo_1_steps.zip", suited_to("a.zip", 1));
    publisher.await_log(NOT_RESUMED);
}

#[test]
fn a_first_save_with_no_signal_is_confirmed_once_the_next_is_there() {
    let site = Site::directory();
    let _publisher = site.start("publish trainer URL").ready();
    for step in [1, 2] {
        site.dir("trainer").write(&format!("ppo_{step}_steps.zip"), suited_to("a.zip", step));
        eventually("a commit", || site.listed("step").len() as u64 == step);
    }
    eventually("two confirmed commits", || site.confirmed("step").len() == 2);
}
