//! Disks that fill, hang, are rolled back or are cloned.

use rand::RngExt;

use crate::kvd::ConfigFile;
use crate::simulation::{Node, Sim};
use crate::{Mutation, ServerModel};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskFault {
    /// Appends to the AOF fail. The state file has its space reserved.
    Full,
    /// Every write and fsync blocks.
    Hung,
    /// Like `Hung`, and the first write to block is made by a master's thread that also runs commands and
    /// sends to replicas.
    HungWithEngine,
}

impl DiskFault {
    pub(crate) fn is_hang(self) -> bool {
        self != DiskFault::Full
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rollback {
    /// The AOF is restored from the last backup.
    Aof,
    /// The AOF and the state file are restored from the last backup.
    Directory,
    /// The AOF loses this many writes.
    Truncation(u64),
}

impl Sim {
    pub fn set_disk_fault(&mut self, node: Node, fault: Option<DiskFault>) {
        if std::mem::replace(&mut self.kvd_mut(node).disk_fault, fault) != fault {
            self.trace(format_args!("the disk of {node:?} has the fault {fault:?}"));
            self.resume_disk_jobs(node);
        }
    }

    pub fn create_backup(&mut self, node: Node) {
        let server_model = self.kvd_mut(node);
        server_model.backup = Some(server_model.disk.clone());
    }

    /// Kills the process, and leaves older data in its directory.
    pub fn roll_back_disk(&mut self, node: Node, rollback: Rollback) {
        self.crash(node);
        self.trace(format_args!("{node:?} is rolled back: {rollback:?}"));
        let ServerModel { disk, backup, .. } = &mut self.kvd_servers[node.index()];
        let Some(mut data) = disk.get_written_data() else { return };
        let offset = data.last_write.offset;
        match (rollback, backup.as_ref().filter(|backup| backup.aof_id == disk.aof_id)) {
            (Rollback::Truncation(write_count), _) => {
                data.last_write =
                    self.write_history.find_ancestor(data.last_write, offset.saturating_sub(write_count));
                if let Some((replication_id, _)) =
                    data.previous_id.take_if(|(_, end_offset)| data.last_write.offset < *end_offset)
                {
                    data.replication_id =
                        self.write_history.find_replication_id(replication_id, data.last_write.offset);
                }
            }
            (_, Some(backup)) if let Some(backup_data) = backup.get_written_data() => {
                data = backup_data;
                if rollback == Rollback::Directory {
                    disk.persistent_state = backup.persistent_state.clone();
                }
            }
            _ => return,
        }
        disk.replace(data);
        disk.offset_before_rollback = Some(offset);
    }

    /// Whether the server may still count as a member although it has lost writes.
    pub(crate) fn is_rolled_back(&self, node: Node) -> bool {
        self.kvd(node).disk.offset_before_rollback.is_some()
    }

    /// Starts a copy of a server's directory on another host, with no `replicaof`. A disk image keeps the
    /// identity of its files. No fault is injected into the clone, and no client connects to it.
    pub fn start_clone(&mut self, original: Node, is_image: bool) -> Node {
        let node = Node::Server(self.topology.server_count);
        self.trace(format_args!("{original:?} is cloned as {node:?}"));
        let mut server_model = ServerModel::new(node, self.kvd(original).settings);
        server_model.disk = self.kvd(original).disk.clone();
        server_model.config = ConfigFile::default();
        server_model.cluster_files = self.kvd(original).cluster_files.clone();
        if !is_image {
            server_model.disk.aof_id = None;
            server_model.disk.directory_id =
                server_model.disk.directory_id.filter(|_| self.mutation == Some(Mutation::ReusesDirectoryId));
        }
        self.kvd_servers.push(server_model);
        self.start(node);
        node
    }

    pub(crate) fn get_clone(&self) -> Option<Node> {
        (self.kvd_servers.len() > self.topology.server_count)
            .then_some(Node::Server(self.topology.server_count))
    }

    pub(crate) fn pick_rollback(&mut self) -> Rollback {
        let write_count = self.random.random_range(1..30);
        [Rollback::Aof, Rollback::Directory, Rollback::Truncation(write_count)]
            [self.random.random_range(0..3)]
    }
}
