//! A directory on FUSE, which treats deleted files that are open as NFS does.

use super::{Process, Site, eventually};

impl Site {
    /// It is unmounted when the server ends.
    pub fn mount_fuse(&self, dir: &str) -> Process {
        self.dir("backing").write("mounted", "");
        std::fs::create_dir(self.dir(dir).0).unwrap();
        let mut bindfs = self.program("bindfs");
        bindfs.args(["-f", "-o", "auto_unmount", "--no-allow-other", "backing", dir]);
        let server = Process::start(bindfs);
        eventually("it is mounted", || self.dir(dir).has("mounted"));
        self.dir(dir).remove("mounted");
        server
    }
}
