//! Credentials stay on the machine, and what we make of a private file is as private.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use crate::harness::proxy::Fault;
use crate::harness::trainer::content;
use crate::harness::weights::torch;
use crate::harness::{BINARY, Dir, MIB, Process, Site, eventually, name, saves};

const SECRET: &str = "made-up-secret";
const WITHHELD: [&str; 8] = [
    "hub/models--org--base/blobs/0a1b",
    ".env",
    ".netrc",
    ".git/config",
    ".aws/credentials",
    ".ssh/id_ed25519",
    ".cache/huggingface/token",
    "logs/__pycache__/train.pyc",
];
/// The uid and gid of `nobody`.
const OTHER_USER: u32 = 65534;

fn strew_secrets(dir: &Dir) {
    WITHHELD.iter().for_each(|path| dir.write(path, SECRET));
    dir.write("deploy_key", format!("-----BEGIN OPENSSH PRIVATE KEY-----\n{SECRET}\n"));
}

fn is_readable_by_others(file: &Path, root: &Path) -> bool {
    let mode = |path: &Path| path.metadata().unwrap().mode();
    let mut folders = file.ancestors().skip(1).take_while(|folder| *folder != root);
    mode(file) & 0o004 != 0 && folders.all(|folder| mode(folder) & 0o001 != 0)
}

#[track_caller]
fn assert_private(site: &Site, dir: &str) {
    let copies = site.dir(dir).files_holding(SECRET);
    let open: Vec<_> = copies.iter().filter(|file| is_readable_by_others(file, site.root.path())).collect();
    assert!(!copies.is_empty() && open.is_empty(), "{open:?} of {copies:?}");
}

#[test]
fn no_credential_reaches_the_store_from_beside_or_inside_any_kind_of_checkpoint() {
    type Save = fn(&Dir);
    let kinds: [(&str, Save); 3] = [
        ("auto", |dir| saves::save(dir, 1, None)),
        ("auto", |dir| dir.write("model.pt", torch(1))),
        ("none", |dir| dir.write("notes.md", "text")),
    ];
    for (layout, save) in kinds {
        let site = Site::directory();
        let trainer = site.dir("trainer");
        strew_secrets(&trainer);
        trainer.write("checkpoint-1/.env", SECRET);
        save(&trainer);
        let script = "$BINARY flush trainer && $BINARY flush trainer";
        let log = site.run(&format!("publish trainer URL --layout {layout} -- {script}")).log();
        assert_eq!(log.matches("stay on this machine").count(), 1, "{log}");
        site.run(&format!("pull URL worker --layout {layout}"));
        let named =
            |key: &String| WITHHELD.contains(&key.as_str()) || key.ends_with(".env") || key == "deploy_key";
        assert!(!site.plain_keys().iter().any(named) && !site.dir("worker").names().is_empty());
        assert!(["store", "worker"].iter().all(|dir| site.dir(dir).files_holding(SECRET).is_empty()));
    }
}

#[test]
fn explain_lists_what_stays_and_one_setting_lets_a_path_through() {
    let site = Site::directory();
    let trainer = site.dir("trainer");
    strew_secrets(&trainer);
    ["tokenizer.json", "rng.key", "optim.p12", "models--actor/w.json"]
        .iter()
        .for_each(|file| trainer.write(&format!("checkpoint-1/{file}"), "{}"));
    saves::save(&trainer, 1, None);
    let explained = site.run("explain trainer").out();
    assert!(
        [".env", ".git", ".ssh", "deploy_key"].iter().all(|path| explained.contains(path)),
        "{explained}"
    );

    site.run("push trainer URL --also-upload .git/config");
    let worker = site.pulled();
    assert!(trainer.names().iter().all(|path| !path.starts_with("checkpoint-1") || worker.has(path)));
    assert_eq!(worker.files_holding(SECRET), [worker.path(".git/config")]);
}

#[test]
fn a_restore_leaves_credentials_where_they_are() {
    let site = Site::directory();
    site.dir("first").write("model.pt", torch(1));
    site.run("push first URL");
    strew_secrets(&site.dir("second"));
    site.run("publish second URL -- true");
    assert_eq!(site.dir("second").read("model.pt"), Some(torch(1)));
    assert!(WITHHELD.iter().all(|path| site.dir("second").text(path) == SECRET));
}

#[test]
fn a_private_file_stays_private_in_a_directory_store_and_on_a_worker() {
    for (closed, mode) in [("weights/w.pt", 0o600), ("weights", 0o700)] {
        for size in [10, 6 * MIB] {
            let site = Site::directory();
            let trainer = site.dir("trainer");
            trainer.write("weights/w.pt", content(SECRET, size));
            trainer.write("open.json", "{}");
            trainer.set_mode(closed, mode);
            site.run("push trainer URL");
            site.run("pull URL worker");
            assert_private(&site, "store");
            assert_private(&site, "worker");
            assert_eq!(site.dir("store").mode("open.json"), trainer.mode("open.json"));
        }
    }
}

#[test]
fn a_side_file_of_a_private_folder_stays_private() {
    let site = Site::directory();
    let trainer = site.push([1]);
    trainer.write("private/notes.md", SECRET);
    trainer.set_mode("private", 0o700);
    site.run("push trainer URL");
    site.run("pull URL worker");
    assert_private(&site, "store");
    assert_private(&site, "worker");
}

#[test]
fn staging_and_aside_are_closed_to_others() {
    let site = Site::in_process();
    site.dir("trainer").save_as(1, SECRET, 1000);
    site.run("push trainer URL");
    site.proxy().spoil(Fault::Silence, |seen| seen.is("GET", ".meta"));
    let pull = site.start("pull URL worker");
    eventually("a file is staged", || !site.dir("worker").files_holding(SECRET).is_empty());
    drop(pull);
    assert_private(&site, "worker");

    site.proxy().heal();
    site.dir("other").write(&format!("{}.index", name(1)), SECRET);
    site.run("pull URL other");
    assert_private(&site, "other/.ckpt-sync/aside");
}

#[test]
#[ignore = "needs root"]
fn what_root_restores_belongs_to_the_owner_of_the_directory() {
    let site = Site::directory();
    saves::save(&site.dir("trainer"), 1, None);
    site.dir("trainer").write("logs/train.log", "text");
    site.run("push trainer URL");
    let dir = site.dir("theirs");
    std::fs::create_dir(&dir.0).unwrap();
    chown(&dir.0, Some(OTHER_USER), Some(OTHER_USER)).unwrap();
    site.run("publish theirs URL -- true");
    let entries = walkdir::WalkDir::new(&dir.0).into_iter().map(Result::unwrap);
    let roots: Vec<_> = entries.filter(|entry| entry.metadata().unwrap().uid() != OTHER_USER).collect();
    assert!(
        dir.has("logs/train.log") && dir.has("checkpoint-1/optimizer.pt") && roots.is_empty(),
        "{roots:?}"
    );
}

#[test]
#[ignore = "needs root"]
fn a_checkpoint_that_we_may_not_read_is_reported_as_that() {
    let site = Site::directory();
    let (root, trainer) = (site.dir(""), site.dir("trainer"));
    saves::save(&trainer, 1, None);
    trainer.set_mode("checkpoint-1/trainer_state.json", 0o600);
    ["", "trainer"].iter().for_each(|folder| root.set_mode(folder, 0o777));
    // The other user may not reach the build folder.
    std::fs::copy(BINARY, root.path("ckpt-sync")).unwrap();
    let mut push = site.program("setpriv");
    push.args([format!("--reuid={OTHER_USER}"), format!("--regid={OTHER_USER}")]);
    push.args(["--clear-groups", "./ckpt-sync", "push", "trainer", &site.url]);
    Process::start(push).exits(1).said("Permission denied").said("same uid");
}
