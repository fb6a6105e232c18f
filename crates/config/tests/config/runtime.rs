use kvd_config::{EventClasses, FeatureAccess, GroupSettings};

use super::*;

#[test]
fn config_set_is_atomic() {
    let mut settings = Settings::default();
    for (name, value, reason) in [
        ("TIMEOUT", "2", "duplicate parameter"),
        ("databases", "1", "can't set immutable config"),
        ("maxmemory-samples", "65", "argument must be between 1 and 64 inclusive"),
        ("hz", "x", "argument couldn't be parsed into an integer"),
        ("save", "1", "Invalid save parameters"),
        ("replica-announce-ip", "a\r\nb", "argument must be a host name or an IP address"),
        ("client-query-buffer-limit", "4gb", "argument must be between 1048576 and 4294967295 inclusive"),
        ("import-mode", "yes", "only 'no' is supported: kvd does not have this mode"),
        ("cluster-enabled", "yes", "can't set immutable config"),
    ] {
        let error = settings.set(&to_byte_pairs(&[("timeout", "1"), (name, value)])).unwrap_err();
        assert_eq!(
            error.to_string(),
            format!("CONFIG SET failed (possibly related to argument '{name}') - {reason}")
        );
        assert_eq!(settings, Settings::default());
    }
}

#[test]
fn config_get_includes_aliases() {
    let mut settings = Settings::default();
    settings.set(&to_byte_pairs(&[("Slave-Priority", "7")])).unwrap();
    let matching = settings.get(|name| name.ends_with("-priority"));
    let expected = [("cluster-replica-priority", b"0"), ("replica-priority", b"7"), ("slave-priority", b"7")];
    assert_eq!(matching, expected.map(|(name, value)| (name, value.to_vec())));
}

#[test]
fn protected_settings_respect_enable_protected_configs() {
    let mut settings = Settings::default();
    for (access, is_local, is_allowed) in [
        (FeatureAccess::No, true, false),
        (FeatureAccess::Local, false, false),
        (FeatureAccess::Local, true, true),
        (FeatureAccess::Yes, false, true),
    ] {
        settings.enable_protected_configs = access;
        for name in ["DIR", "dbfilename"] {
            assert_eq!(
                settings.check_protected(&to_byte_pairs(&[("hz", "1"), (name, "x")]), is_local).is_ok(),
                is_allowed
            );
        }
    }
}

#[test]
fn event_classes_map_to_letters() {
    use EventClasses as E;
    let classes =
        [E::GENERIC, E::STRING, E::LIST, E::SET, E::HASH, E::ZSET, E::EXPIRED, E::EVICTED, E::STREAM];
    let letters: String =
        classes.iter().chain(&[E::NEW, E::KEYSPACE, E::KEYEVENT, E::KEY_MISS]).map(E::to_string).collect();
    assert_eq!(letters, "g$lshzxetnKEm");
    assert_eq!(E::parse(b"mEnKA").unwrap().to_string(), "AnKEm");
}

#[test]
fn group_options_are_set_by_name() {
    let mut group = GroupSettings::new("g", make_endpoint("h", 1), 2);
    group.set(&["QUORUM", "3", "auth-pass", "x"].map(Vec::from)).unwrap();
    for (name, value, error) in [
        ("quorum", "0", "Invalid argument '0' for SENTINEL SET 'quorum'"),
        ("failover-timeout", "x", "Invalid argument 'x' for SENTINEL SET 'failover-timeout'"),
        ("config-epoch", "9", "Unknown option or number of arguments for SENTINEL SET 'config-epoch'"),
    ] {
        assert_eq!(group.set(&["quorum", "9", name, value].map(Vec::from)).unwrap_err().to_string(), error);
    }
    assert_eq!((group.quorum, &group.auth_pass[..]), (3, &b"x"[..]));
    assert!(
        GroupSettings::parse(b"a,b", b"h", b"1", b"1").is_err()
            && GroupSettings::parse(b"a", b"h\n", b"1", b"1").is_err()
    );
}
