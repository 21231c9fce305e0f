//! A run of the binary, with its output in files so that it can be read while it runs.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::eventually;

pub struct Process {
    child: Child,
    output: TempDir,
    leads_group: bool,
}

impl Process {
    pub fn start(command: Command) -> Self {
        Self::start_reading(command, Stdio::null())
    }

    pub fn start_reading(mut command: Command, input: Stdio) -> Self {
        let output = tempfile::tempdir().unwrap();
        let file = |name| File::create(output.path().join(name)).unwrap();
        let child = command.stdin(input).stdout(file("out")).stderr(file("err")).spawn();
        Self {
            child: child.unwrap_or_else(|cause| panic!("cannot start {:?}: {cause}", command.get_program())),
            output,
            leads_group: false,
        }
    }

    pub fn out(&self) -> String {
        fs::read_to_string(self.output.path().join("out")).unwrap()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.out()).unwrap()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join("err")).unwrap()).into()
    }

    #[track_caller]
    pub fn said(&self, text: &str) -> &Self {
        assert!(self.log().contains(text), "the log lacks {text:?}");
        self
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) -> &Self {
        eventually(&format!("the log has {text:?}"), || self.log().contains(text));
        self
    }

    #[track_caller]
    pub fn ready(self) -> Self {
        self.await_log("INFO ready");
        self
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// The names that its open files of that size had, of those that have none now.
    pub fn deleted_files_of(&self, size: usize) -> Vec<String> {
        let open =
            fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().flatten().map(|fd| fd.path());
        let sized = open.filter(|fd| fd.metadata().is_ok_and(|file| file.len() == size as u64));
        let names = sized.filter_map(|fd| Some(fs::read_link(fd).ok()?.to_string_lossy().into_owned()));
        names.filter(|name| name.ends_with("(deleted)")).collect()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// For a command that was given a process group of its own: all of it ends with this value.
    pub fn leading_its_group(mut self) -> Self {
        self.leads_group = true;
        self
    }

    pub fn signal_group(&self, signal: Signal) {
        killpg(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    #[track_caller]
    pub fn code(&mut self) -> i32 {
        eventually("the process exits", || !self.is_running());
        let status = self.child.wait().unwrap();
        status.code().unwrap_or_else(|| -status.signal().unwrap())
    }

    #[track_caller]
    pub fn exits(mut self, code: i32) -> Self {
        assert_eq!(self.code(), code, "the exit code");
        self
    }

    #[track_caller]
    pub fn terminate(self) -> Self {
        self.signal(Signal::SIGTERM);
        self.exits(0)
    }

    /// For a publisher whose trainer exits 0 on SIGTERM, or dies of it.
    #[track_caller]
    pub fn preempt(self) -> Self {
        self.signal(Signal::SIGTERM);
        self.exits(143)
    }

    #[track_caller]
    pub fn await_lines(&self, text: &str, count: usize) -> &Self {
        eventually(&format!("the log has {text:?} {count} times"), || {
            self.log().matches(text).count() >= count
        });
        self
    }

    /// The status of a GET, for a process that was started with `--listen`.
    pub fn probe(&self, path: &str) -> u16 {
        self.get(path)[9..12].parse().unwrap()
    }

    /// The value of the one series with this name, and with `label` among its labels.
    pub fn metric(&self, name: &str, label: &str) -> Option<f64> {
        let (text, start) = (self.get("/metrics"), format!("ckpt_sync_{name}{{"));
        let mut series = text.lines().filter(|line| line.starts_with(&start) && line.contains(label));
        let value = series.next()?.rsplit(' ').next().unwrap().parse().unwrap();
        assert_eq!(series.next(), None);
        Some(value)
    }

    /// The whole reply.
    pub fn get(&self, path: &str) -> String {
        let log = self.await_log("listening on ").log();
        let mut stream =
            std::net::TcpStream::connect(log.split("listening on ").nth(1).unwrap().lines().next().unwrap())
                .unwrap();
        write!(stream, "GET {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        reply
    }
}

/// Dropping it is a SIGKILL.
impl Drop for Process {
    fn drop(&mut self) {
        if self.leads_group && self.is_running() {
            let _ = killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGKILL);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- process {}\n{}{}", self.child.id(), self.out(), self.log());
        }
    }
}
