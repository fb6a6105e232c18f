//! Groups in pods, started and managed by the scripts of docs/containers.md.

mod cluster;

use crate::sandbox::{Sandbox, get_http_status, run_in_sandbox};
use cluster::PodId::{Sentinel, Server};
use cluster::{Cluster, MANUAL_PAGE, Pod, PodId, Variant, list_pods, list_sentinels, list_servers};
use kvd_testkit::Signal::{SIGKILL, SIGTERM};
use kvd_testkit::blocks::read_block;
use kvd_testkit::{Value, wait_until};

/// Defines a module of tests for each scenario, with a test for each of its variants.
macro_rules! scenarios {
    ($($scenario:ident: $($variant:ident),+;)+) => {$(
        mod $scenario {$(
            #[test]
            #[ignore = "needs root and iproute2"]
            fn $variant() {
                super::run_in_sandbox(|sandbox| super::$scenario(sandbox, super::parse_variant(stringify!($variant))));
            }
        )+}
    )+};
}

fn parse_variant(name: &str) -> Variant {
    Variant { has_host_names: name.starts_with("names"), has_fixed_ids: name.ends_with("fixed_ids") }
}

scenarios! {
    restart_all_pods: names, names_fixed_ids, ips, ips_fixed_ids;
    restart_servers_without_sentinels: names, ips;
    replace_sentinels_one_by_one: names, names_fixed_ids, ips, ips_fixed_ids;
    apply_operator_commands_after_restart: names, ips, ips_fixed_ids;
    keep_writes_when_operator_selects_stale_server: ips;
    stop_one_of_two_pods: names, names_fixed_ids, ips, ips_fixed_ids;
    replace_first_volume: names, ips;
    recover_from_lost_first_volume: names, ips;
    roll_pods_by_readiness: names;
    restart_pods_in_order: names, ips;
}

/// Crashes the master, which shows that the current voters can fail over.
fn assert_failover_works(cluster: &mut Cluster) {
    let master = cluster.assert_writable_without_loss();
    cluster.delete_pods(&[master], SIGKILL);
    cluster.assert_writable_without_loss();
}

fn restart_all_pods(sandbox: &Sandbox, variant: Variant) {
    let mut cluster = Cluster::start(sandbox, variant, 3);
    for signal in [SIGKILL, SIGTERM] {
        cluster.delete_pods(&list_pods(3), signal);
        cluster.create_pods(&list_pods(3));
        cluster.assert_writable_without_loss();
        cluster.wait_until_protected();
    }
    assert_failover_works(&mut cluster);
}

fn restart_servers_without_sentinels(sandbox: &Sandbox, variant: Variant) {
    let mut cluster = Cluster::start(sandbox, variant, 3);
    cluster.delete_pods(&list_pods(3), SIGKILL);
    cluster.create_pods(&list_servers(3));
    cluster.assert_writable_without_loss();
    cluster.create_pods(&list_sentinels(3));
    cluster.wait_until_protected();
    assert_failover_works(&mut cluster);
}

fn replace_sentinels_one_by_one(sandbox: &Sandbox, variant: Variant) {
    let mut cluster = Cluster::start(sandbox, variant, 3);
    for sentinel in list_sentinels(3) {
        cluster.delete_pods(&[sentinel], SIGTERM);
        cluster.create_pods(&[sentinel]);
        wait_until("the new sentinel votes", || cluster.get_pod(sentinel).is_voter());
        cluster.assert_writable_without_loss();
    }
    for sentinel in cluster.iter_sentinels() {
        assert_eq!(sentinel.try_call("SENTINEL RESET main"), Some(Value::Int(1)));
    }
    cluster.wait_until_protected();
    wait_until("each sentinel knows only the two others", || {
        cluster.iter_sentinels().all(|pod| pod.get_group_field("num-other-sentinels").as_deref() == Some("2"))
    });
    // Two of three voters are a majority only if the departed ones no longer count.
    cluster.delete_pods(&[Sentinel(0)], SIGKILL);
    assert_failover_works(&mut cluster);
}

/// Runs the page's operator script, and asserts that every command is accepted.
fn send_operator_commands(cluster: &Cluster, master: PodId) {
    let join_addresses =
        |pods: Vec<&Pod>| Vec::from_iter(pods.iter().map(|pod| cluster.get_address(pod.id))).join(" ");
    let variables = format!(
        "MASTER={} REPLICA_HOSTS='{}' SENTINEL_HOSTS='{}'",
        cluster.get_address(master),
        join_addresses(cluster.iter_servers().filter(|pod| pod.id != master).collect()),
        join_addresses(cluster.iter_sentinels().collect())
    );
    cluster
        .get_pod(Sentinel(0))
        .host
        .run_script(&format!("{variables}\n{}", read_block(MANUAL_PAGE, "REPLICAOF NO ONE")));
}

fn apply_operator_commands_after_restart(sandbox: &Sandbox, variant: Variant) {
    let mut cluster = Cluster::start(sandbox, variant, 3);
    cluster.is_operator_managed = true;
    // The operator picks a former replica, and then the former master.
    for target_master in [Server(2), Server(2)] {
        cluster.delete_pods(&list_pods(3), SIGKILL);
        cluster.create_pods(&list_pods(3));
        send_operator_commands(&cluster, target_master);
        cluster.wait_until_protected();
        if variant.has_host_names {
            // The servers may have chosen a master first. An operator repeats its commands until they take
            // effect.
            send_operator_commands(&cluster, target_master);
        }
        wait_until("the chosen server is master", || cluster.assert_writable_without_loss() == target_master);
        cluster.wait_until_protected();
    }
    assert_failover_works(&mut cluster);
}

fn keep_writes_when_operator_selects_stale_server(sandbox: &Sandbox, variant: Variant) {
    let mut cluster = Cluster::start(sandbox, variant, 3);
    cluster.is_operator_managed = true;
    cluster.delete_pods(&[Server(2)], SIGKILL);
    cluster.assert_writable_without_loss();
    cluster.delete_pods(&[list_servers(2), list_sentinels(3)].concat(), SIGKILL);
    cluster.create_pods(&list_pods(3));
    send_operator_commands(&cluster, Server(2));
    cluster.assert_writable_without_loss();
    cluster.wait_until_protected();
    cluster.assert_writable_without_loss();
}

fn stop_one_of_two_pods(sandbox: &Sandbox, variant: Variant) {
    let mut cluster = Cluster::start(sandbox, variant, 2);
    // The replica and its sentinel stop together, and then with the sentinel first. So does the master.
    for (index, is_sentinel_first) in [(1, false), (1, true), (0, true)] {
        let pod = [Server(index), Sentinel(index)];
        if is_sentinel_first {
            pod.iter().rev().for_each(|&id| cluster.delete_pods(&[id], SIGTERM));
        } else {
            cluster.delete_pods(&pod, SIGTERM);
        }
        assert_eq!(cluster.assert_writable_without_loss(), Server(1 - index));
        cluster.create_pods(&pod);
        cluster.wait_until_protected();
    }
    cluster.assert_writable_without_loss();
}

fn replace_first_volume(sandbox: &Sandbox, variant: Variant) {
    let mut cluster = Cluster::start(sandbox, variant, 3);
    cluster.delete_pods(&[Server(0)], SIGKILL);
    cluster.erase_volume(0);
    let master = cluster.assert_writable_without_loss();
    wait_until("the sentinels name the new master", || {
        cluster.iter_sentinels().all(|pod| pod.get_group_field("ip") == Some(cluster.get_address(master)))
    });
    cluster.create_pods(&[Server(0)]);
    cluster.wait_until_protected();
    assert_failover_works(&mut cluster);
}

fn recover_from_lost_first_volume(sandbox: &Sandbox, variant: Variant) {
    let mut cluster = Cluster::start(sandbox, variant, 3);
    cluster.delete_pods(&list_pods(3), SIGKILL);
    cluster.erase_volume(0);
    cluster.create_pods(&list_pods(3));
    wait_until_ready(&cluster, &list_servers(3)[1..]);
    wait_until("the empty first server refuses writes", || {
        matches!(cluster.get_pod(Server(0)).try_call("DEL absent"), Some(Value::Error(_)))
    });
    wait_until("the sentinels have heard from the other servers", || {
        cluster.iter_sentinels().all(|pod| {
            let replicas = pod.try_call("SENTINEL REPLICAS main").unwrap_or(Value::Null);
            list_servers(3)[1..].iter().all(|&id| {
                let address = Value::bulk(cluster.get_address(id));
                let is_discovered = |replica: &Value| {
                    replica.get_field("ip") == Some(&address)
                        && replica.get_field("runid") != Some(&Value::bulk(""))
                };
                replicas.as_list().is_some_and(|replicas| replicas.iter().any(is_discovered))
            })
        })
    });
    cluster.is_forced = true;
    cluster.get_pod(Sentinel(0)).host.run_script("kvsentinel failover main --force");
    cluster.assert_writable_without_loss();
    cluster.wait_until_protected();
}

/// The HTTP status of the page's probe of this name.
fn run_probe(pod: &Pod, probe: &str) -> Option<u16> {
    let probes = read_block(MANUAL_PAGE, "livenessProbe");
    let request = probes.split_once(probe).unwrap().1.split_once("{path: ").unwrap().1;
    let (path, port) = request.split_once('}').unwrap().0.split_once(", port: ").unwrap();
    let port = if pod.is_server() { port.parse().unwrap() } else { 9380 };
    get_http_status((pod.host.ip, port).into(), path)
}

fn wait_until_ready(cluster: &Cluster, ids: &[PodId]) {
    for &id in ids {
        wait_until(&format!("{id:?} is ready"), || {
            assert_eq!(run_probe(cluster.get_pod(id), "livenessProbe"), Some(200), "{id:?} is not live");
            run_probe(cluster.get_pod(id), "readinessProbe") == Some(200)
        });
    }
}

fn roll_pods_by_readiness(sandbox: &Sandbox, variant: Variant) {
    let mut cluster = Cluster::start(sandbox, variant, 3);
    for index in (0..3).rev() {
        let pod = [Server(index), Sentinel(index)];
        cluster.delete_pods(&pod, SIGTERM);
        cluster.assert_writable_without_loss();
        cluster.create_pods(&pod);
        wait_until_ready(&cluster, &pod);
    }
    cluster.wait_until_protected();
    cluster.assert_writable_without_loss();
}

/// `podManagementPolicy: OrderedReady` starts a pod only once the one before it is ready.
fn restart_pods_in_order(sandbox: &Sandbox, variant: Variant) {
    let mut cluster = Cluster::start(sandbox, variant, 3);
    cluster.delete_pods(&list_pods(3), SIGKILL);
    for index in 0..3 {
        let pod = [Server(index), Sentinel(index)];
        cluster.create_pods(&pod);
        wait_until_ready(&cluster, &pod);
    }
    cluster.assert_writable_without_loss();
    cluster.wait_until_protected();
}
