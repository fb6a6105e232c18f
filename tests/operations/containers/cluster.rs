//! Pods as a StatefulSet runs them: each start has a new IP address, and only servers have a volume.

use std::cell::Cell;
use std::fs;

use kvd_testkit::{Signal, Value, wait_for, wait_until};

use crate::sandbox::{Host, Job, Sandbox};
use kvd_testkit::blocks::read_block;

pub const MANUAL_PAGE: &str = "docs/containers.md";
const PASSWORD: &str = "pod-password";

#[derive(Clone, Copy)]
pub struct Variant {
    pub has_host_names: bool,
    pub has_fixed_ids: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum PodId {
    Server(usize),
    Sentinel(usize),
}

pub struct Pod {
    pub id: PodId,
    pub host: Host,
    job: Option<Job>,
}

impl Pod {
    pub fn is_server(&self) -> bool {
        matches!(self.id, PodId::Server(_))
    }

    pub fn try_call(&self, command: &str) -> Option<Value> {
        self.host.try_call(if self.is_server() { 6379 } else { 26379 }, Some(PASSWORD), command)
    }

    /// Whether the group configuration lists this sentinel's acceptor. Its id and address may equal a
    /// departed voter's.
    pub fn is_voter(&self) -> bool {
        let state = fs::read(self.host.home.join("sentinel-26379.state")).unwrap_or_default();
        let state: serde_json::Value = serde_json::from_slice(&state).unwrap_or_default();
        let voter_state = &state["state"]["groups"]["main"]["stake"];
        voter_state["record"]["voters"]
            .as_array()
            .is_some_and(|voters| voters.iter().any(|voter| voter["seat"] == voter_state["seat"]))
    }

    /// A field of `SENTINEL MASTER`.
    pub fn get_group_field(&self, name: &str) -> Option<String> {
        Some(self.try_call("SENTINEL MASTER main")?.get_field(name)?.as_str()?.into())
    }
}

pub struct Cluster<'a> {
    sandbox: &'a Sandbox,
    variant: Variant,
    pub pods: Vec<Pod>,
    /// Kept so that a failing test prints their logs.
    deleted_pods: Vec<Pod>,
    /// Whether every server starts without `replicaof`, as under an operator.
    pub is_operator_managed: bool,
    /// Whether `FORCE` has been used, after which `+data-loss` is expected.
    pub is_forced: bool,
    write_count: Cell<usize>,
}

pub fn list_servers(pod_count: usize) -> Vec<PodId> {
    (0..pod_count).map(PodId::Server).collect()
}

pub fn list_sentinels(pod_count: usize) -> Vec<PodId> {
    (0..pod_count).map(PodId::Sentinel).collect()
}

pub fn list_pods(group_size: usize) -> Vec<PodId> {
    [list_servers(group_size), list_sentinels(group_size)].concat()
}

impl<'a> Cluster<'a> {
    /// A protected group of `size` servers and `size` sentinels, with some acknowledged writes.
    pub fn start(sandbox: &'a Sandbox, variant: Variant, group_size: usize) -> Self {
        let (pods, deleted_pods, write_count) = Default::default();
        let mut cluster = Self {
            sandbox,
            variant,
            pods,
            deleted_pods,
            is_operator_managed: false,
            is_forced: false,
            write_count,
        };
        cluster.create_pods(&list_pods(group_size));
        cluster.wait_until_protected();
        cluster.assert_writable_without_loss();
        cluster
    }

    pub fn get_pod(&self, id: PodId) -> &Pod {
        self.pods.iter().find(|pod| pod.id == id).unwrap_or_else(|| panic!("{id:?} is not running"))
    }

    pub fn iter_servers(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| pod.is_server())
    }

    pub fn iter_sentinels(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| !pod.is_server())
    }

    /// The address by which other pods know a pod.
    pub fn get_address(&self, id: PodId) -> String {
        match id {
            _ if !self.variant.has_host_names => self.get_pod(id).host.ip.to_string(),
            PodId::Server(index) => format!("kvd-{index}.kvd.test"),
            PodId::Sentinel(index) => format!("sentinel-{index}.kvd.test"),
        }
    }

    /// Schedules all the pods, and then starts them in parallel.
    pub fn create_pods(&mut self, ids: &[PodId]) {
        for &id in ids {
            let host =
                self.sandbox.add_host([10, 1, 0, (self.pods.len() + self.deleted_pods.len() + 1) as u8]);
            let ip = host.ip;
            self.pods.push(Pod { id, host, job: None });
            if self.variant.has_host_names {
                self.sandbox.set_host_name(&self.get_address(id), ip);
            }
        }
        ids.iter().for_each(|&id| self.start_container(id));
        for &id in ids {
            wait_until(&format!("{id:?} answers"), || self.get_pod(id).try_call("PING").is_some());
        }
    }

    fn start_container(&mut self, id: PodId) {
        // Like a Service, it lists only the pods that have started.
        let sentinels = self.iter_sentinels().filter(|pod| pod.job.is_some());
        let mut sentinels =
            Vec::from_iter(sentinels.map(|pod| format!("{}:26379", self.get_address(pod.id))));
        if sentinels.is_empty() || self.is_operator_managed {
            sentinels = vec!["127.0.0.1:26379".into()];
        }
        let pod_address = self.get_address(id);
        let first_server = match id {
            PodId::Server(_) if self.is_operator_managed => pod_address.clone(),
            PodId::Sentinel(_) if self.is_operator_managed => "127.0.0.1".into(),
            _ => self.get_address(PodId::Server(0)),
        };
        let pod = self.pods.iter_mut().find(|pod| pod.id == id).unwrap();
        pod.host.set_variable("SELF", pod_address);
        pod.host.set_variable("FIRST_SERVER", first_server);
        pod.host.set_variable("SENTINELS", sentinels.join(","));
        pod.host.set_variable("KVD_PASSWORD", PASSWORD);

        // The timeouts allow for a loaded machine.
        let script = match id {
            PodId::Server(index) => {
                let secrets = format!("requirepass {PASSWORD}\nmasterauth {PASSWORD}\nsync-timeout 1500\n");
                pod.host.write_file("server-secrets.conf", secrets);
                let volume = self.sandbox.create_directory(&format!("volume{index}"));
                read_block(MANUAL_PAGE, "exec kvd ").replace("/data", volume.to_str().unwrap())
            }
            PodId::Sentinel(index) => {
                let mut secrets = format!(
                    "requirepass {PASSWORD}\nsentinel auth-pass main {PASSWORD}\n\
                     sentinel down-after-milliseconds main 3000\n"
                );
                if self.variant.has_fixed_ids {
                    secrets += &format!("sentinel myid {:040x}\n", index + 1);
                }
                pod.host.write_file("sentinel-secrets.conf", secrets);
                read_block(MANUAL_PAGE, "exec kvsentinel ")
            }
        };
        let home = pod.host.home.to_str().unwrap();
        pod.job = Some(pod.host.start_daemon(&script.replace("/etc/kvd", home).replace("/run/kvd", home)));
    }

    /// Signals all the pods at once, waits for their exit, and makes their addresses unreachable.
    pub fn delete_pods(&mut self, ids: &[PodId], signal: Signal) {
        let mut pods = Vec::from_iter(self.pods.extract_if(.., |pod| ids.contains(&pod.id)));
        assert_eq!(pods.len(), ids.len(), "not all of {ids:?} are running");
        // Processes that crash together must not react to each other's exit.
        let signals = if signal == Signal::SIGKILL { &[Signal::SIGSTOP, signal][..] } else { &[signal] };
        for &signal in signals {
            pods.iter_mut().for_each(|pod| pod.job.as_mut().unwrap().process.signal(signal));
        }
        for pod in &mut pods {
            let status = pod.job.as_mut().unwrap().process.wait();
            assert!(signal == Signal::SIGKILL || status.success(), "{:?} ended with {status}", pod.id);
            pod.host.set_connected(false);
        }
        self.deleted_pods.append(&mut pods);
    }

    pub fn erase_volume(&self, index: usize) {
        fs::remove_dir_all(self.sandbox.create_directory(&format!("volume{index}"))).unwrap();
    }

    /// Waits until the members and the voters are exactly the running pods.
    #[track_caller]
    pub fn wait_until_protected(&self) {
        let member_count = self.iter_servers().count().to_string();
        let voter_count = self.iter_sentinels().count().to_string();
        let expected =
            [("protection", "protected"), ("sync-members", &member_count), ("voters", &voter_count)];
        wait_until(&format!("every sentinel reports {expected:?}, and every server is a member"), || {
            let is_member = |info: Value| info.as_str().is_some_and(|info| info.contains("sync_member:1"));
            let has_expected_fields = |pod: &Pod| {
                expected.iter().all(|&(name, value)| pod.get_group_field(name).as_deref() == Some(value))
            };
            self.iter_sentinels().all(|pod| has_expected_fields(pod) && pod.is_voter())
                && self.iter_servers().all(|pod| pod.try_call("INFO replication").is_some_and(is_member))
        });
    }

    /// Waits until a server acknowledges a write, checks that it has all earlier ones, and returns it.
    #[track_caller]
    pub fn assert_writable_without_loss(&self) -> PodId {
        let write_count = self.write_count.get() + 1;
        let master = wait_for("a server acknowledges a write", || {
            self.iter_servers().find(|pod| {
                let reply = pod.try_call(&format!("EVAL \"redis.call('SADD', KEYS[1], ARGV[1]) return redis.call('SCARD', KEYS[1])\" 1 writes {write_count}"));
                let Some(Value::Int(stored_count)) = reply else { return false };
                assert_eq!(stored_count as usize, write_count, "{:?} lacks acknowledged writes", pod.id);
                true
            })
        });
        self.write_count.set(write_count);
        for pod in self.pods.iter().chain(&self.deleted_pods) {
            let log = pod.job.as_ref().unwrap().read_output();
            assert!(self.is_forced || !log.contains("+data-loss"), "{:?} reports a loss of data", pod.id);
        }
        master.id
    }
}
