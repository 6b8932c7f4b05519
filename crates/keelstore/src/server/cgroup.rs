//! The memory limit that a container or a service manager has put on this process.

use std::fs::read_to_string;
use std::path::Path;

/// Returns the lowest limit of the process's own cgroup and of those above it. `root` has `proc` and `sys`.
pub fn memory_limit(root: &Path) -> Option<u64> {
    let memberships = read_to_string(root.join("proc/self/cgroup")).ok()?;
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|it| it == "memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        // In a container, the mount may be the process's own group, and the longer paths do not exist.
        let of = |group: &Path| {
            read_to_string(root.join(mount).join(group).join(file)).ok()?.trim().parse::<u64>().ok()
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(of).min()
    };
    memberships.lines().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    fn limit_with(memberships: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let files = files.iter().map(|(path, text)| (format!("sys/fs/cgroup/{path}"), *text));
        for (path, text) in files.chain([("proc/self/cgroup".to_owned(), memberships)]) {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        super::memory_limit(root.path())
    }

    #[test]
    fn the_lowest_limit_above_the_process_counts() {
        let files = [
            ("a/memory.max", "500\n"),
            ("a/b/memory.max", "max\n"),
            ("a/b/c/memory.max", "700\n"),
            ("z/memory.max", "1\n"),
        ];
        assert_eq!(limit_with("0::/a/b/c\n", &files), Some(500));
        assert_eq!(limit_with("0::/\n", &files), None);
        let first_version = [("memory/memory.limit_in_bytes", "300\n")];
        assert_eq!(limit_with("5:cpu:/z\n4:memory:/docker/x\n", &first_version), Some(300));
    }
}
