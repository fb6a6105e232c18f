use std::process::Command;

use super::*;

const MONITORING_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/monitoring");

#[test]
fn metrics_reflect_commands_and_replication_state() {
    let [master, replica, sentinel] = start_group();
    master.server.connect().call_pipeline(["SELECT 3", "SET a 1", "SET b 2 EX 1000", "GET c", "LPOP a"]);
    let metrics = master.wait_for_response("/metrics", "kvd_keys{db=\"3\"} 2");
    for line in [
        "# TYPE kvd_command_calls_total counter",
        "kvd_command_calls_total{command=\"set\"} 2",
        "kvd_errors_total{code=\"WRONGTYPE\"} 1",
        "kvd_keys_expiring{db=\"3\"} 1",
        "kvd_master 1",
        "kvd_replicas 1",
    ] {
        assert!(metrics.lines().any(|actual| actual == line), "no {line} in:\n{metrics}");
    }
    master.wait_for_response(
        "/metrics",
        &format!("kvd_replica_lag_bytes{{replica=\"{}\"}} 0\n", replica.server.address()),
    );
    replica.wait_for_response("/metrics", "\nkvd_master_link_up 1\n");
    sentinel.wait_for_response("/metrics", &format_sample("waiting", 0));
    sentinel.server.connect().call_args(&["SENTINEL", "PAUSE", GROUP_NAME]);
    sentinel.wait_for_response("/metrics", &format_sample("paused", 1));
    drop(replica);
    sentinel.wait_for_response("/metrics", &format_sample("replicas_ready", 0));
}

#[test]
fn metrics_and_health_reflect_cluster_state() {
    let node = HttpNode::start(prepare_kvd().cluster_node());
    let mut client = node.server.connect();
    node.wait_for_response("/health/ready", "200 ok");
    node.wait_for_response("/health/cluster", "503 cluster_state is fail");
    node.wait_for_response("/metrics", "\nkvd_cluster_slots_unassigned 16384\n");
    client.assert_reply("CLUSTER ADDSLOTSRANGE 0 16383", "OK");
    assert_eq!(node.get("/health/cluster"), "200 ok\n");
    node.wait_for_response("/health/master", "200 ok");
    let labels = format!("{{shard=\"{}\"}}", client.call_text("CLUSTER MYSHARDID"));
    let metrics = node.get("/metrics");
    for line in [
        "kvd_cluster_ok 1",
        &format!("kvd_shard_slots{labels} 16384"),
        &format!("kvd_shard_protected{labels} 0"),
    ] {
        assert!(metrics.lines().any(|actual| actual == line), "no {line} in:\n{metrics}");
    }
    assert_eq!(HttpNode::start(prepare_kvd()).get("/health/cluster"), "503 cluster-enabled is no\n");
}

/// Returns the `/metrics` output of every kind of node.
fn scrape_all_node_types() -> Vec<String> {
    let certificates = Certificates::generate();
    let tls_nodes = [ServerBuilder::server(KVD), ServerBuilder::new(KVSENTINEL)]
        .map(|builder| HttpNode::start(builder.tls(&certificates)));
    let group = start_group_and_switch_over();
    group[1].server.connect().call_pipeline(["SET a 1", "LPOP a"]);
    group[1]
        .server
        .connect()
        .call_pipeline(["BACKUP", "ARCHIVE", "GAP"].map(|event| format!("DATASET REPORT g {event} 1")));
    group[1]
        .server
        .connect()
        .call_pipeline(["BACKUP", "ARCHIVE"].map(|event| format!("DATASET REPORT never EXPECT-{event} 1")));
    for name in
        ["kvd_replica_lag_bytes", "kvd_aof_history_size_bytes", "kvd_aof_history_start_timestamp_seconds"]
    {
        group[1].wait_for_response("/metrics", name);
    }
    group
        .iter()
        .chain(&tls_nodes)
        .chain([&HttpNode::start(prepare_kvd().cluster_node())])
        .map(|node| node.wait_for_response("/metrics", "_engine_responsive 1"))
        .collect()
}

fn extract_metric_names(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    words.filter(|word| word.starts_with("kvd_") || word.starts_with("kvsentinel_"))
}

#[test]
fn alerts_and_dashboard_use_only_exported_metrics() {
    let exported_metrics = scrape_all_node_types().concat();
    for file in ["alerts.yml", "dashboard.json"] {
        let text = std::fs::read_to_string(format!("{MONITORING_DIRECTORY}/{file}")).unwrap();
        let missing_metrics = Vec::from_iter(
            extract_metric_names(&text).filter(|name| !exported_metrics.contains(&format!("# TYPE {name} "))),
        );
        assert!(
            extract_metric_names(&text).count() > 20 && missing_metrics.is_empty(),
            "{file}: {missing_metrics:?}"
        );
    }
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_metrics_alerts_and_dashboard_queries() {
    let input_file = tempfile::NamedTempFile::new().unwrap();
    let run_promtool = |args: &[&str], input: &str| {
        std::fs::write(&input_file, input).unwrap();
        let mut command = Command::new(std::env::var_os("KVD_PROMTOOL").unwrap_or("promtool".into()));
        let output = command
            .args(args)
            .current_dir(MONITORING_DIRECTORY)
            .stdin(input_file.reopen().unwrap())
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{args:?}: {}",
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
        );
    };
    scrape_all_node_types().iter().for_each(|scrape| run_promtool(&["check", "metrics"], scrape));
    run_promtool(&["check", "rules", "alerts.yml"], "");
    run_promtool(&["test", "rules", "alerts.test.yml"], "");

    let dashboard: serde_json::Value =
        std::fs::read_to_string(format!("{MONITORING_DIRECTORY}/dashboard.json")).unwrap().parse().unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array());
    let rules = Vec::from_iter(targets.flatten().enumerate().map(|(index, target)| {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        serde_json::json!({ "record": format!("query{index}"), "expr": query })
    }));
    let file = serde_json::json!({ "groups": [{ "name": "dashboard", "rules": rules }] });
    run_promtool(&["check", "rules", input_file.path().to_str().unwrap()], &file.to_string());
}
