//! How much more memory the kernel lets this process use: under its cgroups, and on the host.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

/// An eighth of a limit, within these bounds, is left for the decoding threads, the clients and the kernel.
const MIN_RESERVE_BYTES: u64 = 32 << 20;
const MAX_RESERVE_BYTES: u64 = 1 << 30;

/// What sets a memory limit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LimitSource {
    Maxmemory,
    Cgroup(PathBuf),
    Host,
}

/// A limit, and how many more bytes a load may allocate under it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Headroom {
    pub source: LimitSource,
    pub limit_bytes: u64,
    pub free_bytes: u64,
}

impl Headroom {
    fn with_reserve(source: LimitSource, limit_bytes: u64, used_bytes: u64) -> Self {
        let reserve_bytes = (limit_bytes / 8).clamp(MIN_RESERVE_BYTES, MAX_RESERVE_BYTES);
        let free_bytes = limit_bytes.saturating_sub(used_bytes).saturating_sub(reserve_bytes);
        Self { source, limit_bytes, free_bytes }
    }
}

impl fmt::Display for Headroom {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.source {
            LimitSource::Maxmemory => write!(formatter, "maxmemory")?,
            LimitSource::Cgroup(path) => {
                write!(formatter, "the memory limit of the cgroup {}", path.display())?
            }
            LimitSource::Host => write!(formatter, "the host's memory")?,
        }
        write!(formatter, " ({} bytes)", self.limit_bytes)
    }
}

/// The names of the memory controller's files and counters in one version of cgroups.
struct CgroupVersion {
    limit_files: &'static [&'static str],
    usage_file: &'static str,
    /// The page cache, which the kernel reclaims before it kills a process.
    cache_counters: [&'static str; 2],
}

const CGROUP_V1: CgroupVersion = CgroupVersion {
    limit_files: &["memory.limit_in_bytes"],
    usage_file: "memory.usage_in_bytes",
    cache_counters: ["total_active_file", "total_inactive_file"],
};
const CGROUP_V2: CgroupVersion = CgroupVersion {
    limit_files: &["memory.max", "memory.high"],
    usage_file: "memory.current",
    cache_counters: ["active_file", "inactive_file"],
};

/// The files that hold the limits of this process.
pub struct SystemLimits {
    meminfo_path: PathBuf,
    /// Its cgroups, and their ancestors up to the mount point.
    cgroups: Vec<(PathBuf, &'static CgroupVersion)>,
}

/// Returns the number that follows `name` at the start of a line.
fn find_counter(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|word| *word == name).and(words.next())?.parse().ok()
    })
}

/// Returns the directories of the process's memory cgroup and its ancestors, if `mount` is their file system.
/// `mount` is a line of `mountinfo`, and `memberships` the process's `cgroup` file.
fn find_cgroups(mount: &str, memberships: &str) -> Option<Vec<(PathBuf, &'static CgroupVersion)>> {
    let has_memory_controller = |list: &str| list.split(',').any(|name| name == "memory");
    let (mount_fields, file_system_fields) = mount.split_once(" - ")?;
    let [_, _, _, root, mount_point, ..] = Vec::from_iter(mount_fields.split(' '))[..] else { return None };
    let (version, is_v2) = match Vec::from_iter(file_system_fields.split(' '))[..] {
        ["cgroup2", ..] => (&CGROUP_V2, true),
        ["cgroup", _, options] if has_memory_controller(options) => (&CGROUP_V1, false),
        _ => return None,
    };
    let cgroup_path = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        (if is_v2 { controllers.is_empty() } else { has_memory_controller(controllers) }).then_some(path)
    })?;
    // `mountinfo` escapes in octal. systemd's unit names may contain backslashes.
    let unescape = |field: &str| PathBuf::from(field.replace("\\040", " ").replace("\\134", "\\"));
    let relative_path = Path::new(cgroup_path).strip_prefix(unescape(root)).ok()?;
    Some(relative_path.ancestors().map(|path| (unescape(mount_point).join(path), version)).collect())
}

fn read_cgroup_headroom(directory: &Path, version: &CgroupVersion) -> Option<Headroom> {
    let read_number = |name: &str| fs::read_to_string(directory.join(name)).ok()?.trim().parse::<u64>().ok();
    let statistics = fs::read_to_string(directory.join("memory.stat")).ok()?;
    // In version 1, this includes the ancestors that a container cannot see.
    let inherited_limit = find_counter(&statistics, "hierarchical_memory_limit");
    let limit_bytes =
        version.limit_files.iter().filter_map(|name| read_number(name)).chain(inherited_limit).min()?;
    let cache_bytes = version.cache_counters.iter().filter_map(|name| find_counter(&statistics, name)).sum();
    let used_bytes = read_number(version.usage_file)?.saturating_sub(cache_bytes);
    Some(Headroom::with_reserve(
        LimitSource::Cgroup(directory.components().collect()),
        limit_bytes,
        used_bytes,
    ))
}

impl SystemLimits {
    /// `proc_directory` is the mount point of procfs. A file that cannot be read sets no limit.
    pub fn find(proc_directory: &Path) -> Self {
        let read_file = |name| {
            String::from_utf8_lossy(&fs::read(proc_directory.join(name)).unwrap_or_default()).into_owned()
        };
        let (mounts, memberships) = (read_file("self/mountinfo"), read_file("self/cgroup"));
        let cgroups =
            mounts.lines().filter_map(|mount| find_cgroups(mount, &memberships)).flatten().collect();
        Self { meminfo_path: proc_directory.join("meminfo"), cgroups }
    }

    /// Returns the limit with the fewest free bytes.
    pub fn read_headroom(&self) -> Option<Headroom> {
        let cgroups = self.cgroups.iter().filter_map(|(path, version)| read_cgroup_headroom(path, version));
        cgroups.chain(self.read_host_headroom()).min_by_key(|headroom| headroom.free_bytes)
    }

    fn read_host_headroom(&self) -> Option<Headroom> {
        let text = fs::read_to_string(&self.meminfo_path).ok()?;
        let total_bytes = find_counter(&text, "MemTotal:")? * 1024;
        let used_bytes = total_bytes.saturating_sub(find_counter(&text, "MemAvailable:")? * 1024);
        Some(Headroom::with_reserve(LimitSource::Host, total_bytes, used_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Returns the source, relative to the mock directory, the limit and the free MiB. `ROOT` in a file's text
    /// stands for the mock directory. The host has 8 GiB, of which 4 GiB are available.
    fn read_mock_headroom(files: &[(&str, &str)]) -> (String, u64, u64) {
        let root = tempfile::tempdir().unwrap();
        let root_text = root.path().to_str().unwrap();
        let meminfo = ("proc/meminfo", "MemTotal:  8388608 kB\nMemFree: 1 kB\nMemAvailable:  4194304 kB\n");
        for (name, text) in files.iter().chain([&meminfo]) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text.replace("ROOT", root_text)).unwrap();
        }
        let headroom = SystemLimits::find(&root.path().join("proc")).read_headroom().unwrap();
        let source = match headroom.source {
            LimitSource::Cgroup(path) => path.strip_prefix(root_text).unwrap().display().to_string(),
            source => format!("{source:?}"),
        };
        (source, headroom.limit_bytes / MIB, headroom.free_bytes / MIB)
    }

    #[test]
    fn host_limits_a_process_without_cgroups() {
        assert_eq!(read_mock_headroom(&[]), ("Host".into(), 8192, 3072));
    }

    #[test]
    fn cgroup_v2_ancestor_limits_its_descendants_and_page_cache_is_free() {
        let read_with_high_limit = |high_limit| {
            read_mock_headroom(&[
                ("proc/self/mountinfo", "30 1 0:26 / ROOT/cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"),
                ("proc/self/cgroup", "0::/pod/kvd\n"),
                ("cg/pod/memory.max", "1073741824\n"),
                ("cg/pod/memory.current", "1073741824\n"),
                ("cg/pod/memory.stat", "file 1\ninactive_file 268435456\nactive_file 134217728\n"),
                ("cg/pod/kvd/memory.max", "max\n"),
                ("cg/pod/kvd/memory.high", high_limit),
                ("cg/pod/kvd/memory.current", "67108864\n"),
                ("cg/pod/kvd/memory.stat", "inactive_file 0\n"),
            ])
        };
        assert_eq!(read_with_high_limit("max\n"), ("cg/pod".into(), 1024, 256));
        assert_eq!(read_with_high_limit("134217728\n"), ("cg/pod/kvd".into(), 128, 32));
    }

    #[test]
    fn cgroup_v1_in_a_container_has_the_limit_of_a_hidden_ancestor() {
        let mounts = "31 1 0:27 /a\\134x2db ROOT/cpu rw - cgroup cgroup rw,cpu\n\
                      32 1 0:28 /a\\134x2db ROOT/memory rw - cgroup cgroup rw,memory\n";
        let headroom = read_mock_headroom(&[
            ("proc/self/mountinfo", mounts),
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/a\\x2db\n0::/\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.usage_in_bytes", "268435456\n"),
            ("memory/memory.stat", "hierarchical_memory_limit 536870912\ntotal_inactive_file 67108864\n"),
        ]);
        assert_eq!(headroom, ("memory".into(), 512, 256));
    }
}
