//! Which templates a test may use, by the version of its peer.

use std::process::Command;
use std::sync::OnceLock;

use crate::common::Peer;

/// The servers that must understand a sequence, apart from kvd.
#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    OnlyKvd,
    /// The peer runs the commands.
    Server(Peer),
    /// The peer is a replica of the kvd that runs the commands.
    Replica(Peer),
}

impl Audience {
    /// `requirement` is the prefix of a line in templates.txt, such as `@redis=8.4,valkey=9.2`.
    pub fn satisfies(self, requirement: &str) -> bool {
        let peer = match self {
            Self::Server(peer) => peer,
            Self::Replica(peer) if requirement.starts_with("@@") => peer,
            _ => return true,
        };
        let mut versions =
            requirement.trim_start_matches('@').split(',').map(|item| item.split_once('=').unwrap());
        versions.any(|(name, version)| name == peer.name() && read_version(peer) >= parse_version(version))
    }
}

/// Returns the major and minor version.
fn parse_version(text: &str) -> [u32; 2] {
    let mut numbers = text.split('.').map(|number| number.parse().unwrap());
    std::array::from_fn(|_| numbers.next().unwrap())
}

fn read_version(peer: Peer) -> [u32; 2] {
    static VERSIONS: [OnceLock<[u32; 2]>; 2] = [const { OnceLock::new() }; 2];
    *VERSIONS[peer as usize].get_or_init(|| {
        let output = Command::new(peer.get_tool_path("server")).arg("--version").output().unwrap();
        let version = parse_version(str::from_utf8(&output.stdout).unwrap().split_once(" v=").unwrap().1);
        eprintln!("cases that need a later {} than {}.{} are left out", peer.name(), version[0], version[1]);
        version
    })
}
