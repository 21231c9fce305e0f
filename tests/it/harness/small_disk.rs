//! A disk that a test can fill.

use std::fs;

use super::{Dir, MIB, Process, Site, eventually};

/// A disk of 20 MiB at `small`, in a mount namespace that lives as long as the value.
pub struct SmallDisk {
    holder: Process,
    pub dir: Dir,
}

impl SmallDisk {
    pub fn of(site: &Site) -> Self {
        fs::create_dir(site.dir("small").0).unwrap();
        let mut command = site.program("unshare");
        let script = "mount -t tmpfs -o size=20m tmpfs small && echo $$ && exec sleep 1000";
        command.args(["--map-root-user", "--mount", "sh", "-c", script]);
        let holder = Process::start(command);
        eventually("it is mounted", || holder.out().ends_with('\n'));
        Self { dir: Dir(format!("/proc/{}/cwd/small", holder.out().trim()).into()), holder }
    }

    /// `line` is as for `Site::start`.
    pub fn start(&self, site: &Site, line: &str) -> Process {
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

    pub fn free_mib(&self) -> usize {
        let disk = nix::sys::statvfs::statvfs(&self.dir.0).unwrap();
        (disk.blocks_available() * disk.fragment_size()) as usize / MIB
    }
}
