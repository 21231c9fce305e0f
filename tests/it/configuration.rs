//! sidecar.yaml, variables and flags.

use crate::harness::{Process, Site};

const FILE: &str = "\
# a comment
keep: 3
syncs:
  - publish: trainer
    url: ${STORE}/${RUN:-dev}
    part_size: 16MiB
    lease_ttl: 30s
";

fn with_file(site: &Site, text: impl AsRef<[u8]>, line: &str) -> std::process::Command {
    site.dir("").write("sidecar.yaml", text);
    let mut command = site.command(line);
    command.env("STORE", &site.url);
    command
}

#[test]
fn a_file_loads_the_same_with_a_bom_or_crlf() {
    let site = Site::directory();
    let check = |text: &str| {
        Process::start(with_file(&site, text, "check -c sidecar.yaml --offline --json")).exits(0).json()
    };
    let clean = check(FILE);
    assert_eq!(clean["syncs"][0]["url"], format!("{}/dev", site.url));
    for text in [format!("\u{FEFF}{FILE}"), FILE.replace('\n', "\r\n"), FILE.trim_end().into()] {
        assert_eq!(check(&text), clean);
    }
    assert_eq!(site.dir("").names(), ["sidecar.yaml"]);
}

#[test]
fn a_mistake_is_refused_with_its_line_and_the_nearest_name() {
    let site = Site::directory();
    let mistakes = [
        ("lease_ttl:", "lease_tll:", "line 7", "`lease_ttl`"),
        ("30s", "30", "line 7", "such as 500ms, 30s"),
        ("16MiB", "1KiB", "line 6", "from 5.0 MiB"),
        ("keep: 3", "layout: tensorflw", "line 2", "`tensorflow`"),
        ("keep: 3", "keep: 0", "line 2", "from 1"),
        ("${STORE}", "${UNSET}", "line 5", "UNSET"),
        ("- publish", "- publsh", "line 4", "`publish`"),
        ("  - publish", "\t- publish", "line 4", "the tab"),
        ("publish: ", "publish:\u{A0}", "line 4", "no-break space"),
        ("# a comment", "```yaml", "line 1", "Markdown fence"),
    ];
    for (right, wrong, line, hint) in mistakes {
        Process::start(with_file(&site, FILE.replace(right, wrong), "run -c sidecar.yaml"))
            .exits(2)
            .said(line)
            .said(hint);
    }
    site.fails("run -c absent.yaml", 2).said("absent.yaml");
    assert_eq!(site.dir("").names(), ["sidecar.yaml"]);
}

#[test]
fn a_flag_wins_over_a_variable_and_a_variable_over_the_file() {
    let site = Site::directory();
    let kept = |variable: Option<&str>, flag: &str| {
        let mut command = with_file(&site, FILE, &format!("run {flag} -- true"));
        command.envs(variable.map(|value| ("CKPT_SYNC_KEEP", value)));
        Process::start(command).exits(0);
        serde_json::from_slice::<serde_json::Value>(&site.get("dev/.ckpt-sync/head").unwrap()).unwrap()["retention"]["keep"].clone()
    };
    assert_eq!([kept(None, ""), kept(Some("4"), ""), kept(Some("4"), "--keep 5")], [3, 4, 5]);
}

#[test]
fn bad_arguments_exit_2_and_say_what_was_meant() {
    let site = Site::directory();
    site.fails("push URL trainer", 2).said("DIR URL");
    site.fails("pull /no/scheme worker", 2).said("s3://bucket/prefix");
    site.fails("follow URL worker --poll 5", 2).said("--poll");
    site.fails("wait URL --for finishd", 2).said("`finished`");
    site.fails("publish . URL", 2).said("one inside the other");
    site.dir("").write(
        "sidecar.yaml",
        "syncs:\n- {publish: a, url: 's3://b/1'}\n- {follow: a/teacher, url: 's3://b/2'}",
    );
    site.fails("check --offline", 2).said("would publish the inner");
    let mut misspelt = site.command("ls URL");
    misspelt.env("CKPT_SYNC_KEPP", "3");
    Process::start(misspelt).exits(0).said("did you mean CKPT_SYNC_KEEP?");
}

#[test]
fn check_tries_the_store_and_leaves_nothing_in_it() {
    let site = Site::in_process().under("run");
    Process::start(with_file(&site, FILE, "check")).exits(0);
    assert!(site.proxy().count(|seen| seen.headers.contains_key("if-match")) > 0 && site.keys("").is_empty());
    site.proxy()
        .spoil(crate::harness::proxy::Fault::Answer(403, "AccessDenied"), |seen| seen.method == "DELETE");
    Process::start(with_file(&site, FILE, "check")).exits(13).said("cannot delete").said("s3:DeleteObject");
    Process::start(with_file(&site, FILE, "check --offline")).exits(0);
}

#[test]
fn yaml_that_is_nested_too_deeply_is_refused() {
    let site = Site::directory();
    for opening in ["[", "{a: ", "- ", "[[], "] {
        let deep = format!("syncs:\n  {}", opening.repeat(100_000));
        Process::start(with_file(&site, deep, "check -c sidecar.yaml --offline"))
            .exits(2)
            .said("more than 32 deep");
    }
    site.fails(&format!("explain . --layout {{\"checkpoint\":{}", "[".repeat(50_000)), 2)
        .said("more than 32 deep");
}
