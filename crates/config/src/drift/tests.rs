use super::DriftSeverity::{Blocker, None as NoDrift, Problem, Warning};
use super::*;

const LOAD: Load = Load { used_bytes: 1000, client_count: 100, replica_count: 2 };

/// `setting` is a name and a value, or empty. `rules` define the user `app`, unless they are empty.
fn build_profile(setting: &str, rules: &str) -> ServerProfile {
    let mut settings = Settings::default();
    let pair = setting.split_once(' ').map(|(name, value)| (name.as_bytes(), value.as_bytes()));
    settings.set(pair.as_slice()).unwrap();
    let user = (!rules.is_empty()).then(|| (b"app".to_vec(), UserDefinition::parse(rules.split(' '))));
    let profile = ServerProfile::new(&settings, BTreeMap::from_iter(user));
    assert!(ServerProfile::decode(profile.encode(usize::MAX).as_bytes()).as_ref() == Some(&profile));
    profile
}

#[test]
fn severity_of_a_setting_depends_on_the_load() {
    for (master, replica, expected) in [
        ("", "loglevel debug", NoDrift),
        ("", "replica-priority 7", NoDrift),
        ("maxmemory 5000", "", Warning),
        ("", "maxmemory 5000", Problem),
        ("", "maxmemory 1050", Blocker),
        ("maxmemory 900", "maxmemory 1000", Warning),
        ("", "maxclients 5000", Warning),
        ("", "maxclients 100", Blocker),
        ("", "min-replicas-to-write 2", Problem),
        ("", "min-replicas-to-write 3", Blocker),
        ("maxmemory-policy allkeys-lru", "", Problem),
        ("notify-keyspace-events Ex", "", Problem),
        ("appendfsync always", "", Warning),
        ("maxmemory 5000", "replica-priority 0", NoDrift),
    ] {
        let drift = build_profile(replica, "").compute_drift(&build_profile(master, ""), LOAD);
        assert_eq!(drift.severity, expected, "{master} / {replica}: {drift:?}");
    }
}

#[test]
fn user_blocks_a_switchover_only_if_the_replica_may_refuse_it() {
    for (master, replica, expected) in [
        ("on #a #b ~* +@all", "on #b #a sanitize-payload ~* +@all", NoDrift),
        ("on #a", "", Blocker),
        ("", "on #a", Problem),
        ("on #a #b", "on #a", Blocker),
        ("on #a", "on #a #b", Problem),
        ("on nopass", "on #a", Blocker),
        ("on #a ~a -@all +get", "on #a ~* +@all", Problem),
        ("on #a ~a -@all +get", "on #a ~a -@all +get +set", Problem),
        ("on #a ~a -@all +get", "on #a ~b -@all +get", Blocker),
        ("on #a ~* +@all", "on #a ~* +@all -keys", Blocker),
        ("on #a ~* +@all -@dangerous +info", "on #a ~* +@all -@dangerous", Blocker),
        ("on #a ~* +@all", "on #a ~* db=1 +@all", Blocker),
        ("on #a -@all (~a +get) (~b +set)", "on #a -@all (~a +set) (~b +get)", Blocker),
    ] {
        let drift = build_profile("", replica).compute_drift(&build_profile("", master), LOAD);
        assert_eq!(drift.severity, expected, "{master} / {replica}: {drift:?}");
        assert!(!drift.description.contains('#'), "{drift:?}");
    }
}

#[test]
fn reported_drift_takes_precedence_over_the_comparison_of_infos() {
    let replica_info = "run_id:r\r\nmaxmemory:100\r\n";
    let master_info = "maxmemory:0\r\nused_memory:500\r\n";
    assert_eq!(Drift::from_infos(master_info, replica_info).severity, Blocker);
    let drift = Drift { severity: Warning, description: "save is \"\", not \"1 1\"".into() };
    let entry = ReplicaDrift { address: Endpoint::new("::1", 7), run_id: "r".into(), drift: drift.clone() };
    let master_info = format!("{master_info}{}:{entry}\r\n", ReplicaDrift::format_field_name(0));
    assert_eq!(Drift::from_infos(&master_info, replica_info), drift);
}
