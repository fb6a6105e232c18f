//! Runs the code blocks of README.md and docs/, taken from those files, against real processes.
//!
//! Every block must be in one of the three lists below. A list names a block by its page and a selector: a
//! substring that no other block of the page has, or the block's whole text.

mod backups;
mod clients;
mod cluster;
mod group;
mod runbooks;
mod servers;
mod tools;
mod transcript;

use std::collections::BTreeSet;
use std::fs;

use crate::sandbox::{REPOSITORY, run_in_sandbox};
use kvd_testkit::blocks::{find_block, list_pages, parse_blocks, read_block, read_blocks};

/// Defines a test for each row, which passes the selected blocks to a function in a sandbox.
macro_rules! examples {
    ($($name:ident: $function:path, $page:literal, [$($selector:literal),+];)+) => {
        const RUN_HERE: &[(&str, &str)] = &[$($(($page, $selector)),+),+];
        $(
            #[test]
            #[ignore = "needs root, iproute2 and the programs that .ci/run installs"]
            fn $name() {
                run_in_sandbox(|sandbox| $function(sandbox, [$(read_block($page, $selector)),+]));
            }
        )+
    };
}

examples! {
    readme_group: tools::run_readme_group, "README.md", ["mktemp", "kill"];
    backup_commands: backups::run_commands, "docs/backup.md", ["--keep"];
    check_summary: tools::check_snapshot, "docs/check.md", ["--top"];
    cli_commands: tools::run_cli, "docs/cli.md", ["--bigkeys"];
    cli_completions: tools::install_completions, "docs/cli.md", ["kvd completions"];
    clients_redis_py: clients::run_redis_py, "docs/clients.md", ["redis.Sentinel("];
    clients_ioredis: clients::run_ioredis, "docs/clients.md", ["new Redis({"];
    clients_node_redis: clients::run_node_redis, "docs/clients.md", ["createSentinel("];
    clients_redis_rb: clients::run_redis_rb, "docs/clients.md", ["Redis.new("];
    clients_sidekiq: clients::run_sidekiq, "docs/clients.md", ["Sidekiq.configure_server"];
    clients_predis: clients::run_predis, "docs/clients.md", ["new Predis"];
    clients_phpredis: clients::run_phpredis, "docs/clients.md", ["new RedisSentinel("];
    clients_shell: clients::run_shell_client, "docs/clients.md", ["kvd cli"];
    cluster_setup: cluster::run_setup, "docs/cluster.md", ["cluster-enabled", "cluster create"];
    cluster_import: cluster::run_import, "docs/cluster.md", ["cluster import"];
    configuration_command_lines: servers::run_command_lines, "docs/configuration.md", ["# defaults"];
    configuration_yaml: servers::load_server_yaml, "docs/configuration.md", ["replica-read-only"];
    configuration_sentinel: servers::load_sentinel_configs, "docs/configuration.md", ["sentinel monitor", "groups:"];
    monitoring_http: servers::serve_http, "docs/monitoring.md", ["http-port"];
    monitoring_prometheus: servers::check_prometheus_config, "docs/monitoring.md", ["scrape_configs"];
    operations_commands: tools::run_operations, "docs/operations.md",
        ["export", "$ kvsentinel status", "$ kvsentinel failover", "$ kvsentinel history"];
    operations_drills: tools::run_drills, "docs/operations.md", ["kvsentinel drill"];
    persistence_damaged_aof: servers::refuse_damaged_aof, "docs/persistence.md", ["corrupt data at offset"];
    persistence_restore: servers::restore_backup, "docs/persistence.md", ["cp backup.rdb"];
    persistence_unsupported_type: servers::refuse_unsupported_snapshot, "docs/persistence.md", ["array type"];
    persistence_migrate: servers::migrate_keys, "docs/persistence.md", ["MIGRATE"];
    replication_replica: servers::run_replica, "docs/replication.md", ["--replicaof"];
    scaling_http: servers::serve_http, "docs/scaling.md", ["http-port"];
    scaling_twemproxy: clients::run_twemproxy, "docs/scaling.md", ["sentinel monitor", "follow-masters", "redis.Redis("];
    scripting_commands: servers::run_scripts, "docs/scripting.md", ["FCALL"];
    security_users: servers::load_users, "docs/security.md", ["user app on >secret", "user:"];
    security_clients_have_permissions: clients::run_clients_with_least_permissions, "docs/security.md",
        ["masteruser", "sentinel-user"];
    sentinel_config: servers::run_sentinel, "docs/sentinel.md", ["auth-pass"];
    tls_certificates: clients::run_tls, "docs/tls.md", ["tls-port", "openssl req", "redis-cli", "redis.Redis("];
    writing_modules: tools::run_example_module, "docs/writing-modules.md", ["--loadmodule"];

    runbook_backup: backups::run_runbook, "docs/runbooks/backup-and-restore.md",
        ["--keep-for", "--verify", "--until", "--take-over"];
    runbook_restore: runbooks::restore_group, "docs/runbooks/backup-and-restore.md", ["systemctl stop"];
    runbook_adding_a_shard: cluster::add_shard, "docs/runbooks/adding-a-shard.md", ["add-node", "rebalance"];
    runbook_removing_a_shard: cluster::remove_shard, "docs/runbooks/removing-a-shard.md", ["remove-node"];
    runbook_lost_shard_returns: cluster::restart_lost_shard, "docs/runbooks/losing-a-shard.md", ["DOWN", "--wait 120"];
    runbook_lost_shard_forced: cluster::force_surviving_replica, "docs/runbooks/losing-a-shard.md", ["DOWN", "--force"];
    runbook_lost_shard_discarded: cluster::discard_lost_shard, "docs/runbooks/losing-a-shard.md", ["DOWN", "--discard-data"];
    runbook_disk_full: runbooks::run_disk_full, "docs/runbooks/disk-full.md",
        ["aof_last_write", "DEGRADED", "MISCONF", "df -h", "--wait"];
    runbook_failover_drill: runbooks::run_failover_drill, "docs/runbooks/failover-drill.md",
        ["--switch-back", "--observe", "acknowledges writes", "--to"];
    runbook_master_lost: runbooks::run_master_lost, "docs/runbooks/master-lost.md",
        ["DEGRADED", "kvgroup history", "journalctl"];
    runbook_no_member_returns: runbooks::restart_only_member, "docs/runbooks/no-member-left.md", ["NO MASTER", "--wait"];
    runbook_no_member_forced: runbooks::force_without_member, "docs/runbooks/no-member-left.md",
        ["NO MASTER", "h2# kvgroup failover --force", "journalctl", "cp -r"];
    runbook_no_quorum_returns: runbooks::restore_quorum, "docs/runbooks/no-quorum.md",
        ["NOT POSSIBLE", "NO MASTER", "systemctl start"];
    runbook_no_quorum_forces_master: runbooks::force_surviving_master, "docs/runbooks/no-quorum.md", ["--force"];
    runbook_no_quorum_forces_replica: runbooks::force_surviving_replica, "docs/runbooks/no-quorum.md", ["--force"];
    runbook_planned_maintenance: runbooks::run_planned_maintenance, "docs/runbooks/planned-maintenance.md",
        ["--protected", "kvgroup failover\n", "systemctl stop", "--wait", "kvgroup pause", "kvgroup resume"];
    runbook_undoing_a_mistake: runbooks::undo_flush, "docs/runbooks/undoing-a-mistake.md",
        ["cp -al", "--flushes", "--until", "restore-keys", "rm -r"];
    runbook_replacing_a_host: runbooks::show_lost_host, "docs/runbooks/replacing-a-host.md", ["DEGRADED"];
}

/// Page, selectors, and the file and function of a test that reads those blocks from the page.
const RUN_ELSEWHERE: &[(&str, &[&str], &str, &str)] = &[
    (
        "docs/containers.md",
        &["exec kvd ", "exec kvsentinel "],
        "tests/operations/containers/cluster.rs",
        "start_container",
    ),
    ("docs/containers.md", &["livenessProbe"], "tests/operations/containers/mod.rs", "run_probe"),
    (
        "docs/containers.md",
        &["REPLICAOF NO ONE"],
        "tests/operations/containers/mod.rs",
        "send_operator_commands",
    ),
    // These run the `ansible-playbook` lines on hosts with systemd, and check the hosts instead of the output.
    (
        "docs/runbooks/backup-and-restore.md",
        &["backup.yml", "kvd_restore_file"],
        "tests/hosts/test_nodes.py",
        "test_backup_and_restore",
    ),
    (
        "docs/runbooks/backup-and-restore.md",
        &["restore.yml -e kvd_restore_over"],
        "tests/hosts/test_day_two.py",
        "test_restoring_onto_new_hosts",
    ),
    (
        "docs/runbooks/rotating-passwords.md",
        &["site.yml"],
        "tests/hosts/test_day_two.py",
        "test_rotating_every_password",
    ),
    (
        "docs/runbooks/losing-a-site.md",
        &["--limit", "site.yml\n"],
        "tests/hosts/test_site.py",
        "test_losing_a_site",
    ),
    (
        "docs/runbooks/adding-a-shard.md",
        &["add-shard.yml"],
        "tests/hosts/test_cluster.py",
        "test_adding_a_shard",
    ),
    (
        "docs/runbooks/migrating-from-redis.md",
        &["=preflight", "=switchover", "migrate.yml\n"],
        "tests/hosts/test_migration.py",
        "test_migration_from_redis",
    ),
    (
        "docs/runbooks/no-quorum.md",
        &["site.yml"],
        "tests/hosts/test_rerun.py",
        "test_with_the_old_master_powered_off_and_then_rebuilt",
    ),
    (
        "docs/runbooks/replacing-a-host.md",
        &["replace-node.yml"],
        "tests/hosts/test_nodes.py",
        "test_replacing_a_live_master_and_then_a_dead_one",
    ),
    (
        "docs/runbooks/upgrade.md",
        &["upgrade.yml\n", "upgrade.yml -e", "site.yml"],
        "tests/hosts/test_rolling.py",
        "test_upgrade_and_the_way_back",
    ),
    (
        "docs/runbooks/losing-a-site.md",
        &["--dry-run", "is the master of main", "asynchronous no", "failover --to"],
        "tests/operations/sentinel_tools/sites.rs",
        "runbook_promotes_the_second_site_and_returns_to_the_first",
    ),
    (
        "docs/recipes.md",
        &["page:/pricing", "BF.RESERVE", "requests:ada", "lock:report", "BLMOVE", "ZADD", "FCALL"],
        "tests/operations/recipes.rs",
        "every_recipe_returns_the_documented_replies",
    ),
    (
        "docs/runbooks/rotating-passwords.md",
        &["new-password\n", "new-password --retire", "rotate replica"],
        "tests/operations/sentinel_tools/changes.rs",
        "runbook_rotates_every_password_without_a_failed_login",
    ),
    // .ci/run builds the files that these blocks must equal.
    (
        "docs/writing-modules.md",
        &["crate-type", "valkey_module!"],
        "tests/modules/example.rs",
        "manual_shows_the_files_of_the_example",
    ),
    (
        "docs/migration.md",
        &["--json", "kvsentinel rollback", "dump.group", "dump.rdb"],
        "tests/compatibility/migration/procedure.rs",
        "running_group_migrates_to_kvd_and_back_without_loss",
    ),
    (
        "docs/migration.md",
        &["$ kvsentinel preflight"],
        "tests/compatibility/migration/preflight.rs",
        "preflight_prints_the_documented_report",
    ),
];

const RUNS_CARGO: &str = "it runs Cargo, which would rebuild or rerun the test suite from within a test";
const CHANGES_THE_SYSTEM: &str = "it installs packages or changes systemd units on the machine";
const NEEDS_REGISTRY: &str = "its library comes from a package registry that CI does not have";
const IS_SYNOPSIS: &str = "it is a syntax synopsis with placeholders";

/// Page, selectors, and why no test can run those blocks.
const NOT_RUNNABLE: &[(&str, &[&str], &str)] = &[
    ("README.md", &["cargo install"], RUNS_CARGO),
    ("docs/writing-modules.md", &["cargo new", "cargo build"], RUNS_CARGO),
    ("docs/performance.md", &["cargo bench"], RUNS_CARGO),
    (
        "docs/testing.md",
        &["--test scenarios", "--test nemesis", "soak", "starvation", "kvd-model"],
        RUNS_CARGO,
    ),
    ("docs/install.md", &["apt install", "dnf install", "[Service]"], CHANGES_THE_SYSTEM),
    ("docs/runbooks/upgrade.md", &["apt install"], CHANGES_THE_SYSTEM),
    ("docs/clients.md", &["NewFailoverClient", "Jedis", "RedisURI", "ConnectionMultiplexer"], NEEDS_REGISTRY),
    ("docs/sentinel.md", &["[FILE]", "[FORCE]"], IS_SYNOPSIS),
    (
        "docs/ansible.md",
        &["$EDITOR", "ansible-galaxy", "kvd_settings", "kvd_instance"],
        "it needs the reader's own inventory, vault and certificates",
    ),
    (
        "docs/runbooks/backup-and-restore.md",
        &["before-restore"],
        "it lists a directory that is named after one past run",
    ),
];

#[test]
fn every_block_is_run_or_has_a_reason() {
    let other_lists =
        RUN_ELSEWHERE.iter().map(|row| (row.0, row.1)).chain(NOT_RUNNABLE.iter().map(|row| (row.0, row.1)));
    let other_entries =
        other_lists.flat_map(|(page, selectors)| selectors.iter().map(move |&selector| (page, selector)));
    let mut listed_blocks = BTreeSet::new();
    let mut errors = Vec::new();
    for (page, selector) in RUN_HERE.iter().copied().chain(other_entries) {
        match find_block(page, selector) {
            Ok(block) => drop(listed_blocks.insert((page.to_owned(), block.line_number))),
            Err(error) => errors.push(error.to_string()),
        }
    }
    for page in list_pages() {
        for block in read_blocks(&page) {
            if !listed_blocks.contains(&(page.clone(), block.line_number)) {
                errors.push(format!("{page}:{}: the block is in no list", block.line_number));
            }
        }
    }
    assert!(errors.is_empty(), "update tests/operations/examples/mod.rs:\n{}", errors.join("\n"));
}

#[test]
fn other_tests_exist_and_read_their_pages() {
    for (page, _, file, function) in RUN_ELSEWHERE {
        let source = fs::read_to_string(format!("{REPOSITORY}/{file}")).unwrap();
        assert!(source.contains(&format!(" {function}(")), "{file} has no function {function}");
        assert!(source.contains(page), "{file} does not read {page}");
    }
}

#[test]
fn indented_and_tilde_fences_are_found() {
    let blocks = parse_blocks("1. Step\n\n   ```sh\n   a\n\n     b\n   ```\n~~~\n```\n~~~\n");
    let fields = blocks.iter().map(|block| (block.line_number, block.text.as_str()));
    assert_eq!(Vec::from_iter(fields), [(3, "a\n\n  b\n"), (8, "```\n")]);
}
