//! A script as root and PID 1 of new namespaces. Outside them it is an unused uid with no rights, so neither
//! a kubelet nor systemd can touch this machine. All in them ends with this value. It takes root.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use super::{Dir, Process, eventually};

/// The first of the 65,536 ids that stand for those inside.
pub const OUTER_ROOT: u32 = 300_000;
const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn tools() -> PathBuf {
    std::env::var_os("CLUSTER_TOOLS").expect("CLUSTER_TOOLS must name what .ci/install-cluster filled").into()
}

/// With nothing of our environment.
pub fn bare(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", PATH);
    command
}

#[track_caller]
pub fn shell(folder: &Path, script: &str) {
    let mut command = bare("sh");
    command.current_dir(folder).args(["-euc", script]).env("PROJECT", in_project("")).env("TOOLS", tools());
    command.env("MINIO_PATH", std::env::var_os("PATH").unwrap());
    Process::start(command).exits(0);
}

pub struct Namespaces {
    /// `unshare`, whose death kills PID 1.
    parent: Child,
    init: u32,
    home: Dir,
}

impl Namespaces {
    /// Runs `script` of tests/peers/hosts in `home`, where it finds `tools`. `first` is run outside, as root.
    pub fn start(home: &Dir, script: &str, own_network: bool, first: &str) -> Self {
        assert!(nix::unistd::geteuid().is_root(), "this test needs root, to make namespaces");
        let mut users = bare("unshare").args(["--user", "cat"]).stdin(Stdio::piped()).spawn().unwrap();
        let of = |process: &str, file: &str| PathBuf::from(format!("/proc/{process}/{file}"));
        let holder = users.id().to_string();
        eventually("there is a user namespace", || {
            fs::read_link(of(&holder, "ns/user")).unwrap() != fs::read_link(of("self", "ns/user")).unwrap()
        });
        for map in ["uid_map", "gid_map"] {
            let mut file = fs::File::options().write(true).open(of(&holder, map)).unwrap();
            file.write_all(format!("0 {OUTER_ROOT} 65536").as_bytes()).unwrap();
        }
        fs::copy(in_project("tests/peers/hosts").join(script), home.path("init")).unwrap();
        fs::create_dir_all(home.path("tools")).unwrap();
        shell(&home.0, &format!("chown -R --from=0 {OUTER_ROOT}:{OUTER_ROOT} . && chmod 755 ."));

        let network = if own_network { "--net" } else { "" };
        let enter = format!(
            "{first}
            mount --bind \"$0\" tools
            exec nsenter --target {holder} --user unshare --mount --pid --uts --ipc --cgroup {network} --fork --kill-child --mount-proc ./init"
        );
        let log = fs::File::create(home.path("init.log")).unwrap();
        let mut command = bare("unshare");
        command.args(["--mount", "sh", "-euc", &enter]).arg(tools()).current_dir(&home.0);
        let mut parent =
            command.stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let (children, mut init) = (format!("/proc/{0}/task/{0}/children", parent.id()), None);
        eventually("there is a PID 1", || {
            assert!(parent.try_wait().unwrap().is_none(), "{}", home.text("init.log"));
            let is_init = |child: &&str| {
                fs::read_to_string(of(child, "status"))
                    .is_ok_and(|status| status.contains(&format!("NSpid:\t{child}\t1\n")))
            };
            init = fs::read_to_string(&children)
                .unwrap()
                .split_whitespace()
                .find(is_init)
                .map(|id| id.parse().unwrap());
            init.is_some()
        });
        drop(users.stdin.take());
        users.wait().unwrap();
        Self { parent, init: init.unwrap(), home: home.clone() }
    }

    pub fn is_running(&self) -> bool {
        Path::new(&format!("/proc/{}/ns/mnt", self.init)).exists()
    }

    /// As root inside.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = bare("nsenter");
        command.args(["--target", &self.init.to_string(), "--all"]).arg(program).env("HOME", &self.home.0);
        command
    }

    /// As ourselves, with only their network.
    pub fn command_on_network(&self, program: &str) -> Command {
        let mut command = bare("nsenter");
        command.args(["--target", &self.init.to_string(), "--net", program]);
        command
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        let _ = self.parent.kill();
        let _ = self.parent.wait();
        eventually("PID 1 is gone", || !self.is_running());
        if std::thread::panicking() {
            eprintln!("--- init\n{}", self.home.text("init.log"));
        }
    }
}
