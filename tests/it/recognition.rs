//! What `auto` makes of directories that are not quite a trainer's usual one, and what `explain` says.

use std::fs;

use crate::harness::saves::{lightning, save};
use crate::harness::weights::{pickle, suited_to, torch, torch_with};
use crate::harness::{Dir, Site, eventually};

fn write(dir: &Dir, paths: &str, step: u64) {
    paths.split(' ').for_each(|path| dir.write(path, suited_to(path, step)));
}

#[test]
fn variations_of_known_trainers_are_complete() {
    for (layout, name, paths) in [
        (
            "accelerate",
            "checkpoint-5",
            "checkpoint-5/unet/diffusion_pytorch_model.safetensors checkpoint-5/random_states_0.pkl",
        ),
        ("accelerate", "step_300", "epoch_1/random_states_0.pkl step_300/random_states_0.pkl"),
        (
            "huggingface",
            "checkpoint-5",
            "checkpoint-5/adapter_model.safetensors checkpoint-5/trainer_state.json",
        ),
        (
            "dcp",
            "step200-loss0.45",
            "step90-loss0.99/a.distcp step90-loss0.99/.metadata step200-loss0.45/a.distcp step200-loss0.45/.metadata",
        ),
        ("torch", "snapshot", "slot0/a.distcp slot0/.metadata slot1/a.distcp slot1/.metadata"),
        (
            "numbered",
            "global_step2",
            "global_step1/mp_rank_00_model_states.pt global_step2/mp_rank_00_model_states.pt",
        ),
        ("torch", "snapshot", "checkpoint.pth.tar model_best.pt"),
        ("keras", "snapshot", "latest.weights.h5"),
    ] {
        let site = Site::directory();
        write(&site.dir("trainer"), paths, 1);
        let found = site.run("explain trainer --json --settle 0s").json();
        let newest = &found["checkpoints"][0];
        assert!(newest["name"] == name && newest["current"] == true, "{found}");
        assert_eq!(found["layout"], layout);
    }
}

#[test]
fn what_is_exported_after_the_last_checkpoint_travels_too() {
    let site = Site::directory();
    save(&site.dir("made"), 2, None);
    let script = "cp -r made/checkpoint-2 trainer; touch trainer/*/trainer_state.json; $BINARY flush trainer; \
                  cp made/*/model.safetensors trainer/checkpoint-2/model_ema.safetensors; $BINARY flush trainer; \
                  cp made/*/model.safetensors trainer; echo {} > trainer/config.json";
    site.run(&format!("publish trainer URL -- set -e; {script}"));
    assert!(site.has("model.safetensors") && site.has("config.json") && site.has(".finished"));
    assert_eq!(site.pulled().names(), site.dir("trainer").names());
}

#[test]
fn a_pointer_of_the_users_own_names_whichever_checkpoint_is_installed() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    write(&trainer, "step_1/a.distcp step_1/.metadata", 1);
    site.run("push trainer URL");
    trainer.write("latest.txt", "/run/step_1\n");
    site.run("push trainer URL");
    assert!(site.has("latest.txt"));
    std::os::unix::fs::symlink("step_1", trainer.path("latest")).unwrap();
    site.run("push trainer URL");
    write(&trainer, "step_2/a.distcp step_2/.metadata", 2);
    site.run("push trainer URL");
    for step in [2, 1] {
        site.run(&format!("rollback URL step_{step}"));
        let pulled = site.pulled();
        assert_eq!(pulled.text("latest.txt"), format!("/run/step_{step}\n"));
        assert_eq!(pulled.read("latest/.metadata"), Some(pickle(&[&step.to_string()])));
    }
}

#[test]
fn a_lightning_run_is_not_led_by_the_model_that_it_started_from_but_ends_with_its_export() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    trainer.write("resnet50.ckpt", lightning(90_000));
    site.run("push trainer URL");
    let _publisher = site.start("publish trainer URL").ready();
    for (name, step) in [("epoch=0-step=4.ckpt", 4), ("on_exception.ckpt", 7)] {
        trainer.write(name, lightning(step));
        assert!(site.run("flush trainer").out().ends_with(&format!(" {name}\n")));
    }
    assert_eq!(site.pulled().read("last.ckpt"), Some(lightning(7)));
}

#[test]
fn a_deepspeed_tag_is_ordered_by_the_step_inside() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    for (tag, step) in
        [("epoch0_step900", "900"), ("best", "950"), ("epoch1_step30", "1030"), ("best", "1100")]
    {
        trainer
            .write(&format!("{tag}/mp_rank_00_model_states.pt"), torch_with(0, &[("global_steps", step)], 2));
        trainer.write("latest", tag);
        assert!(site.run("push trainer URL").out().ends_with(&format!(" {tag}\n")));
    }
    assert_eq!(site.steps(), [1100, 1030, 950, 900]);
    site.run("verify URL");
}

#[test]
fn prime_rls_checkpoints_take_over_from_its_broadcasts() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    let _publisher = site.start("publish trainer URL").ready();
    let broadcast = |step| {
        write(
            &trainer,
            &format!("broadcasts/step_{step}/model.safetensors broadcasts/step_{step}/STABLE"),
            step,
        )
    };
    broadcast(4);
    site.run("flush trainer");
    let parts = ["trainer/__0_0.distcp", "trainer/.metadata", "orchestrator/progress.pt"];
    write(&trainer, &parts.map(|part| format!("checkpoints/step_3/{part}")).join(" "), 3);
    broadcast(5);
    assert!(site.run("flush trainer").out().ends_with(" checkpoints/step_3\n"));
}

#[test]
fn a_last_save_with_less_in_it_is_restored_with_the_one_before() {
    // The export alone looks like the start of another trainer's save. In the first case both appear in one scan.
    for script in [
        "mv made trainer/run",
        "mkdir trainer/run; mv made/step-2 trainer/run; $BINARY flush trainer; mv made/step-3 trainer/run",
    ] {
        let site = Site::directory();
        write(&site.dir("made"), "step-2/__0_0.distcp step-2/.metadata", 2);
        write(&site.dir("made"), "step-3/model.safetensors step-3/model.safetensors.index.json", 3);
        site.run(&format!("publish trainer URL -- set -e; {script}"));
        assert_eq!(site.listed("layout"), ["dcp", "dcp"]);
        assert_eq!(site.pulled().names(), site.dir("trainer").names());
    }
}

#[test]
fn folders_of_one_step_are_restored_together_and_an_empty_one_is_no_checkpoint() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    write(
        &trainer,
        "model_step9/a.distcp model_step9/.metadata optim_step9/a.distcp optim_step9/.metadata",
        9,
    );
    site.run("push trainer URL");
    assert_eq!(site.pulled().names(), trainer.names());
    fs::create_dir_all(site.dir("other").path("it1")).unwrap();
    assert!(site.run(r#"explain other --layout {"checkpoint":"it{step}"}"#).out().contains("holds no file"));
}

#[test]
fn a_clean_exit_does_not_excuse_a_rank() {
    let site = Site::directory();
    save(&site.dir("made"), 2, None);
    site.fails("publish trainer URL --ranks 2 -- mv made/checkpoint-2 trainer", 14).said("1 of 2 ranks");
    assert!(site.listed("id").is_empty() && !site.has(".finished"));
}

#[test]
fn folders_that_only_look_like_a_known_trainers_are_judged_by_their_own_habits() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    let layout = || site.run("explain trainer --json").json()["layout"].clone();
    trainer.write("checkpoint-1/model.safetensors", suited_to("a.safetensors", 1));
    assert!(site.run("explain trainer").out().contains("looks like the start of a save by `huggingface`"));
    trainer.write("checkpoint-2/model.safetensors", suited_to("a.safetensors", 2));
    assert_eq!(layout(), "numbered");
    fs::remove_dir_all(&trainer.0).unwrap();
    for run in ["actor", "critic"] {
        save(&site.dir(&format!("trainer/{run}")), 2, None);
    }
    assert_eq!(layout(), "huggingface");
}

#[test]
fn explain_gives_each_reason_and_takes_a_description_from_the_file() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    ["it1/w.pt", "it1/DONE", "it2/w.pt", "export.pt"].iter().for_each(|path| trainer.write(path, torch(1)));
    let yaml = "syncs:\n  - publish: trainer\n    url: ${STORE:-s3://bucket/run}\n    layout:\n      name: mine\n      checkpoint: it{step}\n      marker: DONE\n";
    site.dir("").write("sidecar.yaml", yaml);
    let text = site.run("explain trainer -c sidecar.yaml").out();
    for part in [
        "layout: mine",
        "incomplete: it has no \"DONE\"",
        "the one to resume from",
        "in no checkpoint: export.pt",
    ] {
        assert!(text.contains(part), "{text}");
    }
    assert!(!trainer.has(".ckpt-sync"));
    site.dir("").write("sidecar.yaml", yaml.replace("marker", "markr"));
    site.fails("check --offline", 2).said("line 5").said("did you mean `marker`");
    site.fails(r#"push trainer URL --layout {"checkpoint":"it{step}","marker":"DONE"}"#, 14);
    site.fails("publish elsewhere URL -- true", 2).said("give its description");
}

#[test]
fn files_that_keep_changing_without_a_checkpoint_get_a_warning() {
    let site = Site::directory();
    let publisher = site.start("publish trainer URL --alarm-after 100ms").ready();
    eventually("it warns", || {
        site.dir("trainer").write("state.model", fastrand::u64(..).to_string());
        publisher.log().contains("no checkpoint has completed")
    });
    publisher.said("state.model").said("ckpt-sync explain");
}

#[test]
fn the_help_names_every_layout_that_can_be_chosen() {
    let site = Site::directory();
    let (help, refusal) =
        (site.run("explain --help").out(), site.fails("explain trainer --layout ?", 2).log());
    let choices = refusal.split_once("The choices are ").unwrap().1;
    let named: Vec<_> = help.split([' ', ',', '\n']).collect();
    choices.trim().split(", ").for_each(|choice| assert!(named.contains(&choice), "{choice}"));
}
