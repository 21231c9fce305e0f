//! The memory limit of the container or unit that we run in, which is the least on the way up its control groups.

use std::fs;
use std::path::Path;

pub fn memory_limit() -> Option<u64> {
    limit_under(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
}

/// In a container the mount may start below the path that `memberships` gives, and then only its top is found.
fn limit_under(mount: &Path, memberships: &str) -> Option<u64> {
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (top, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let read =
            |group: &Path| fs::read_to_string(top.join(group).join(file)).ok()?.trim().parse::<u64>().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    memberships.lines().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_limit_above_us_counts_in_either_version() {
        let mount = tempfile::tempdir().unwrap();
        let files = [
            ("pod/memory.max", "500\n"),
            ("pod/ours/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "700\n"),
        ];
        for (path, text) in files.map(|(path, text)| (mount.path().join(path), text)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let limits = ["0::/pod/ours\n", "5:cpu:/a\n4:memory:/docker/a:b\n", "0::/\n"]
            .map(|text| limit_under(mount.path(), text));
        assert_eq!(limits, [Some(500), Some(700), None]);
    }
}
