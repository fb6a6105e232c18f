//! The daemons in a container's namespaces: as PID 1, and with its resolver configuration.

use super::*;

#[test]
#[ignore = "needs unshare, nsenter, ip and user namespaces"]
fn pid_1_reaps_orphans_keeps_script_statuses_and_stops_on_sigterm() {
    let script = r#"
        printf '#!/bin/sh\nsleep 0.1 &\nexit 7\n' >notify && chmod +x notify
        printf 'sentinel monitor g 127.0.0.1 1 1\nsentinel notification-script g ./notify\n' >sentinel.conf
        : >server.conf
        has_no_children() { [ -z "$(cat /proc/$1/task/*/children)" ]; }
        check_daemon() {
            unshare --pid --fork "$1" $2 --port 7000 >log &
            parent=$!
            retry "$KVD" cli -p 7000 PING
            pid=$(tr -d ' ' </proc/$parent/task/$parent/children)
            grep -q 'with pid 1$' log
            nsenter --target $pid --pid sh -c 'for index in 1 2 3; do sleep 0.1 & done'
            retry grep -q "$3" log
            retry has_no_children $pid
            kill -TERM $pid
            wait $parent
            cat log
        }
        check_daemon "$KVD" server.conf 'ready to accept'
        check_daemon "$KVSENTINEL" sentinel.conf 'script-error'
    "#;
    let output = run_in_namespaces(script, &[]);
    assert_eq!(output.matches("exiting").count(), 2, "{output}");
    let mut script_errors = output.lines().filter(|line| line.contains("script-error"));
    assert!(script_errors.all(|line| line.ends_with("notify 0 7")), "{output}");
}

#[test]
#[ignore = "needs unshare, ip and user namespaces"]
fn names_resolve_as_in_glibc_while_dns_is_unresponsive() {
    let script = r#"
        echo '127.0.0.2 app_db_1 primary' >hosts
        printf 'nameserver 192.0.2.2\nsearch a.test b.test\noptions timeout:30\n' >resolv.conf
        echo 'hosts: files dns' >nsswitch.conf
        for name in hosts resolv.conf nsswitch.conf; do mount --bind $name /etc/$name; done
        [ ! -d /var/run/nscd ] || mount -t tmpfs tmpfs /var/run/nscd
        # Packets for the DNS server arrive on this namespace's loopback device, which drops them.
        ip route add 192.0.2.2 dev lo
        start_server() { port=$1; shift; mkdir $port; "$KVD" --port $port --dir $port "$@" >$port.log & }
        has_output() { expected=$1; shift; "$KVD" cli "$@" | grep -q "$expected"; }
        start_server 7000 --bind 127.0.0.2
        start_server 7001 --replicaof only-in-dns 7000
        retry "$KVD" cli -h app_db_1 -p 7000 SET key value
        retry "$KVD" cli -p 7001 PING
        retry sh -c "grep -qx dns /proc/$!/task/*/comm"
        for name in app_db_1 primary 127.2; do
            "$KVD" cli -p 7001 REPLICAOF $name 7000
            retry has_output master_link_status:up -p 7001 INFO replication
        done
        "$KVD" cli -h primary -p 7000 MIGRATE only-in-dns 7000 key 0 100 2>&1 || :
        printf 'sentinel monitor silent only-in-dns 7000 1\nsentinel monitor g app_db_1 7000 1\n' >sentinel.conf
        "$KVSENTINEL" sentinel.conf >sentinel.log &
        retry has_output 7001 -p 26379 SENTINEL REPLICAS g
    "#;
    let output = run_in_namespaces(script, &[]);
    assert!(output.starts_with("OK\nOK\nOK\n") && output.contains("IOERR"), "{output}");
}
