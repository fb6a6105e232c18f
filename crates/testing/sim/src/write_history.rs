//! Every write that any master has executed. Each has one parent, so the last write identifies a data set.

use std::collections::BTreeMap;

use kvd_failover::ReplicationId;

/// The default is the empty data set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Write {
    pub offset: u64,
    id: usize,
}

impl Write {
    /// 0 for the empty data set, and then in the order of execution.
    pub fn index(self) -> usize {
        self.id
    }
}

#[derive(Default)]
pub(crate) struct WriteHistory {
    parents: Vec<Write>,
    /// For each replication id: the one before it, and the offset at which that ended.
    branch_points: BTreeMap<ReplicationId, (ReplicationId, u64)>,
}

impl WriteHistory {
    pub fn append(&mut self, parent: Write) -> Write {
        self.parents.push(parent);
        Write { offset: parent.offset + 1, id: self.parents.len() }
    }

    pub fn record_branch(&mut self, id: ReplicationId, previous_id: (ReplicationId, u64)) {
        self.branch_points.entry(id).or_insert(previous_id);
    }

    /// The replication id that the stream `id` had at `offset`, as an AOF that is truncated there records it.
    pub fn find_replication_id(&self, mut id: ReplicationId, offset: u64) -> ReplicationId {
        while let Some(&(previous_id, end_offset)) = self.branch_points.get(&id)
            && offset < end_offset
        {
            id = previous_id;
        }
        id
    }

    pub fn get_parent(&self, write: Write) -> Write {
        self.parents[write.id - 1]
    }

    /// Whether the data set that ends in `last_write` has `write`, and therefore all of its ancestors.
    pub fn contains(&self, last_write: Write, write: Write) -> bool {
        self.find_ancestor(last_write, write.offset) == write
    }

    pub fn find_ancestor(&self, mut last_write: Write, offset: u64) -> Write {
        while last_write.offset > offset {
            last_write = self.get_parent(last_write);
        }
        last_write
    }

    /// The last write that both data sets have.
    pub fn find_common_ancestor(&self, a: Write, b: Write) -> Write {
        let (mut a, mut b) = (self.find_ancestor(a, b.offset), self.find_ancestor(b, a.offset));
        while a != b {
            a = self.get_parent(a);
            b = self.get_parent(b);
        }
        a
    }
}
