//! Real client libraries, set up as the manual says.

use kvd_testkit::{Client, Signal, Value, render_reply, wait_until};

use super::group::{Group, PASSWORD, SERVER, wait_until_listening, wait_until_loaded};
use crate::sandbox::{Host, Job, REPOSITORY, Sandbox, get_tool_path};

/// Runs a client that prints a line for each acknowledged `INCR n`, through a frozen master and then a crashed
/// one. Returns the client's output.
fn assert_writes_resume(group: &mut Group, mut client: Job) -> String {
    client.wait_for_output("acknowledged");
    let wait_for_acknowledgements = || {
        let count_acknowledgements = || client.read_output().matches("acknowledged\n").count();
        let expected_count = count_acknowledgements() + 10;
        wait_until("the client writes to the new master", || count_acknowledgements() >= expected_count);
        expected_count
    };
    group.nodes[0].freeze_server();
    wait_for_acknowledgements();
    group.nodes[0].stop_unit(SERVER, Signal::SIGKILL);
    group.nodes[0].start_unit(SERVER);
    group.wait_until_healthy();

    let master = group.find_master();
    group.nodes[master].stop_unit(SERVER, Signal::SIGKILL);
    let expected_count = wait_for_acknowledgements();
    let counter = group.nodes[group.find_master()].try_call("GET n").and_then(|reply| reply.as_i64());
    assert!(counter >= Some(expected_count as i64), "n is {counter:?}, expected at least {expected_count}");
    client.read_output()
}

fn start_python(host: &Host, program: &str) -> Job {
    host.write_file("client.py", program);
    host.start_script(&format!("{} -u client.py", get_tool_path("KVD_PYTHON").display()))
}

/// Runs `command` with the gems that `.ci/run` unpacks.
fn start_with_gems(host: &Host, command: &str) -> Job {
    let gems = get_tool_path("KVD_PACKAGES").join("trixie/usr/share/rubygems-integration/all");
    host.start_script(&format!("GEM_PATH={} {command}", gems.display()))
}

fn start_ruby(host: &Host, program: &str) -> Job {
    host.write_file("client.rb", format!("$stdout.sync = true\nrequire 'redis'\n{program}"));
    start_with_gems(host, "ruby client.rb")
}

/// PHP is from another Debian release than the system, so it runs with that release's loader and libraries.
fn start_php(host: &Host, program: &str) -> Job {
    host.write_file("client.php", format!("<?php\n$password = $sentinelPassword = '{PASSWORD}';\n{program}"));
    host.start_script(&format!(
        "usr={}/trixie/usr; libraries=$usr/lib/{}-linux-gnu
         $libraries/ld-linux-* --library-path $libraries $usr/bin/php8.4 -n -d include_path=$usr/share/php \
         -d extension_dir=$(echo $usr/lib/php/2*) -d extension=igbinary -d extension=redis client.php",
        get_tool_path("KVD_PACKAGES").display(),
        std::env::consts::ARCH
    ))
}

pub fn run_redis_py(sandbox: &Sandbox, [example]: [String; 1]) {
    let mut group = Group::start_orders(sandbox);
    let program = format!(
        "import time, redis\npassword = sentinel_password = '{PASSWORD}'\n{example}
while True:
    time.sleep(0.02)
    try:
        master.incr('n')
        print('acknowledged')
    except (redis.ConnectionError, redis.TimeoutError) as error:
        print(error)"
    );
    let client = start_python(group.get_host(1), &program);
    assert_writes_resume(&mut group, client);
}

/// `import` is the statement that imports the library.
fn run_node_client(sandbox: &Sandbox, import: &str, example: &str) {
    let mut group = Group::start_orders(sandbox);
    let program = format!(
        "{import};\nconst password = '{PASSWORD}', sentinelPassword = password;\n{example}
         const write = () => master.incr('n').then(() => console.log('acknowledged'), console.error)
             .then(() => setTimeout(write, 20));
         write();"
    );
    group.get_host(1).write_file("client.mjs", program);
    let script = format!("ln -s {REPOSITORY}/tests/clients/node_modules; node client.mjs");
    let client = group.get_host(1).start_script(&script);
    assert_writes_resume(&mut group, client);
}

pub fn run_ioredis(sandbox: &Sandbox, [example]: [String; 1]) {
    run_node_client(sandbox, "import Redis from 'ioredis'", &example);
}

pub fn run_node_redis(sandbox: &Sandbox, [example]: [String; 1]) {
    run_node_client(sandbox, "import { createSentinel } from 'redis'", &example);
}

const RUBY_LOOP: &str = "loop do
  sleep 0.02
  master.incr(key)
  puts 'acknowledged'
rescue Redis::BaseConnectionError => error
  puts error
end";

pub fn run_redis_rb(sandbox: &Sandbox, [example]: [String; 1]) {
    let mut group = Group::start_orders(sandbox);
    let program = format!("key = 'n'\npassword = sentinel_password = '{PASSWORD}'\n{example}{RUBY_LOOP}");
    let client = start_ruby(group.get_host(1), &program);
    assert_writes_resume(&mut group, client);
}

const SIDEKIQ_JOB: &str = "class IncrementJob
  include Sidekiq::Job

  def perform
    Sidekiq.redis { |connection| connection.incr('n') }
    $stdout.write(\"acknowledged\\n\")
  end
end";

const SIDEKIQ_PRODUCER: &str = "loop do
  sleep 0.02
  IncrementJob.perform_async
rescue RedisClient::ConnectionError => error
  puts error
end";

/// Uses the commands of the scheduler and of the web UI.
const SIDEKIQ_API_CALLS: &str = "require 'sidekiq/api'
require 'sidekiq/scheduled'
Sidekiq.logger.level = :warn
IncrementJob.set(queue: 'scheduled').perform_in(0.1)
sleep 0.2
Sidekiq::Scheduled::Enq.new(Sidekiq.default_configuration).enqueue_jobs
sleep 0.05 until Sidekiq::Stats.new.queues['scheduled']
puts Sidekiq::Queue.new('scheduled').map(&:klass), Sidekiq::ProcessSet.new.map { |process| process['queues'] }";

pub fn run_sidekiq(sandbox: &Sandbox, [example]: [String; 1]) {
    let mut group = Group::start_orders(sandbox);
    let host = group.get_host(1);
    let application = format!(
        "$stdout.sync = true\nrequire 'sidekiq'\npassword = sentinel_password = '{PASSWORD}'\n{example}{SIDEKIQ_JOB}"
    );
    host.write_file("application.rb", application);
    host.write_file("producer.rb", SIDEKIQ_PRODUCER);
    host.write_file("api.rb", SIDEKIQ_API_CALLS);
    let _producer = start_with_gems(host, "ruby -r ./application.rb producer.rb");
    let launcher = "require 'sidekiq/cli'; Sidekiq::CLI.instance.tap(&:parse).run";
    let command = format!("ruby -e \"{launcher}\" -- --require ./application.rb --concurrency 2");
    let worker = start_with_gems(host, &command);
    let worker_output = assert_writes_resume(&mut group, worker);
    // Sidekiq only logs a command that fails in its heartbeat or its metrics.
    assert!(!worker_output.contains("ERR "), "{worker_output}");
    let api_client = start_with_gems(group.get_host(1), "ruby -r ./application.rb api.rb");
    assert_eq!(api_client.wait_for_success(), "IncrementJob\ndefault\n");
}

pub fn run_predis(sandbox: &Sandbox, [example]: [String; 1]) {
    let mut group = Group::start_orders(sandbox);
    let program = format!(
        r#"require 'Predis/autoload.php';
        {example}
        for (;; usleep(20000)) {{
            try {{
                $master->incr('n');
                $master->get('n');
                echo "acknowledged\n";
            }} catch (Predis\PredisException $error) {{
                echo $error->getMessage(), "\n";
            }}
        }}"#
    );
    let client = start_php(group.get_host(1), &program);
    assert_writes_resume(&mut group, client);
}

pub fn run_phpredis(sandbox: &Sandbox, [example]: [String; 1]) {
    let mut group = Group::start_orders(sandbox);
    let program = format!(
        r#"{example}
        for (;; usleep(20000)) {{
            try {{
                $master ??= connectToMaster($password, $sentinelPassword);
                echo $master->incr('n') ? "acknowledged\n" : "INCR failed\n";
            }} catch (RedisException $error) {{
                echo $error->getMessage(), "\n";
                $master = null;
            }}
        }}"#
    );
    let client = start_php(group.get_host(1), &program);
    assert_writes_resume(&mut group, client);
}

pub fn run_shell_client(sandbox: &Sandbox, [example]: [String; 1]) {
    assert_eq!(Group::start_orders(sandbox).get_host(1).run_script(&example), "1\n10.0.0.1:6379\n");
}

/// What go-redis 9.24 and redis-rs 2.0 send besides the application's commands, according to their sources.
const SERVER_HANDSHAKES: [&str; 5] = [
    "HELLO 3 AUTH app app-pass",
    "CLIENT SETINFO LIB-NAME library",
    "CLIENT SETNAME name",
    "SELECT 1",
    "ROLE",
];
const SENTINEL_HANDSHAKES: [&str; 10] = [
    "HELLO 3 AUTH app app-pass",
    "CLIENT SETINFO LIB-NAME library",
    "ROLE",
    "SENTINEL MASTERS",
    "SENTINEL SLAVES main",
    "SENTINEL get-master-addr-by-name main",
    "SENTINEL sentinels main",
    "SENTINEL replicas main",
    "SUBSCRIBE +switch-master +slave-reconf-done",
    "PING",
];

pub fn run_clients_with_least_permissions(sandbox: &Sandbox, [server_lines, sentinel_lines]: [String; 2]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    let admin_user_line = "user admin on >admin-pass ~* &* +@all";
    host.write_file("kvd.conf", format!("{server_lines}{admin_user_line}\n"));
    let monitor_line = "sentinel monitor main 127.0.0.1 6379 1";
    host.write_file("sentinel.conf", format!("{monitor_line}\n{sentinel_lines}{admin_user_line}\n"));
    let _daemons =
        ["exec kvd kvd.conf", "exec kvsentinel sentinel.conf"].map(|command| host.start_daemon(command));
    let connect = |port, user: &str| {
        wait_until_listening(&host, port);
        let mut client = host.enter(|| Client::connect(([127, 0, 0, 1], port).into()));
        client.assert_reply(&format!("AUTH {user} {user}-pass"), "OK");
        client
    };
    connect(26379, "app").wait_for_reply("SENTINEL MASTER main", "[...'flags', 'master', ...]");
    connect(6379, "app").wait_for_reply("SET app:n 0", "OK");

    for (port, commands) in [(6379, &SERVER_HANDSHAKES[..]), (26379, &SENTINEL_HANDSHAKES)] {
        for command in commands {
            let reply = connect(port, "app").call(command);
            assert!(!matches!(reply, Value::Error(_)), "{command} on port {port}: {}", render_reply(&reply));
        }
    }
    let ruby_program = "puts Redis.new(name: 'main', sentinels: [{ host: '127.0.0.1', port: 26379 }],
        username: 'app', password: 'app-pass', sentinel_username: 'app', sentinel_password: 'app-pass').incr('app:n')";
    assert_eq!(start_ruby(&host, ruby_program).wait_for_success(), "1\n");
    let python_program = "import redis; login = dict(username='app', password='app-pass')
print(redis.Sentinel([('127.0.0.1', 26379)], sentinel_kwargs=login).master_for('main', **login).incr('app:n'))";
    assert_eq!(start_python(&host, python_program).wait_for_success(), "2\n");
    let node_program = "const master = new (require('ioredis'))({ name: 'main', sentinels: [{ host: '127.0.0.1' }],
        username: 'app', password: 'app-pass', sentinelUsername: 'app', sentinelPassword: 'app-pass', failoverDetector: true });
        master.incr('app:n').then((count) => { console.log(String(count)); process.exit(); });";
    host.write_file("client.cjs", node_program);
    assert_eq!(
        host.run_script(&format!("NODE_PATH={REPOSITORY}/tests/clients/node_modules node client.cjs")),
        "3\n"
    );

    // Clients ignore some refusals, such as that of a subscription.
    [6379, 26379].into_iter().for_each(|port| connect(port, "admin").assert_reply("ACL LOG", "[]"));
    connect(6379, "app").assert_reply("REPLICAOF NO ONE", "-NOPERM ...");
    let mut application = connect(26379, "app");
    application.assert_transcript(
        "SENTINEL FAILOVER main => -NOPERM ...\nPUBLISH __sentinel__:hello x => -NOPERM ...",
    );
}

pub fn run_tls(sandbox: &Sandbox, [config, certificates, redis_cli, redis_py]: [String; 4]) {
    let host = sandbox.add_host([10, 0, 0, 1]);
    host.run_script(&certificates);
    host.write_file("kvd.conf", config.replace("/etc/kvd/", ""));
    let mut server = host.start_daemon("exec kvd kvd.conf");
    server.wait_for_output("ready to accept connections");
    let binaries = get_tool_path("KVD_REDIS_PREFIX").join("bin");
    assert_eq!(host.run_script(&format!("PATH=$PATH:{}\n{redis_cli}", binaries.display())), "PONG\n");

    // Python 3.13 and later set VERIFY_X509_STRICT by default.
    let program = format!(
        "import ssl, redis
create_default_context = ssl.create_default_context
def create_strict_context():
    context = create_default_context()
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context
ssl.create_default_context = create_strict_context
{redis_py}print(client.ping())"
    );
    assert_eq!(start_python(&host, &program).wait_for_success(), "True\n");
    for purpose in ["sslserver", "sslclient"] {
        host.run_script(&format!("openssl verify -x509_strict -purpose {purpose} -CAfile ca.crt node.crt"));
    }
}

pub fn run_twemproxy(sandbox: &Sandbox, [monitor_lines, proxy_script, redis_py]: [String; 3]) {
    let password = "change-me";
    let mut hosts = [1, 2, 3].map(|index| sandbox.add_host([10, 0, 0, index]));
    let shards = [(0, 6379), (1, 6380)];
    let mut jobs = Vec::new();
    for (index, port) in shards {
        jobs.push(hosts[index].start_daemon(&format!("exec kvd --port {port} --requirepass {password}")));
        wait_until_loaded(&hosts[index], port, Some(password));
    }
    let auth_lines = format!("sentinel auth-pass shard1 {password}\nsentinel auth-pass shard2 {password}\n");
    for host in &hosts {
        host.write_file("sentinel.conf", format!("bind {}\n{monitor_lines}{auth_lines}", host.ip));
        jobs.push(host.start_daemon("exec kvsentinel sentinel.conf"));
    }
    let nutcracker = get_tool_path("KVD_NUTCRACKER");
    let libraries = nutcracker.with_file_name(format!("../lib/{}-linux-gnu", std::env::consts::ARCH));
    hosts[2].set_variable("LD_LIBRARY_PATH", libraries.display());
    let install_script =
        format!("mkdir bin; cp {} bin; cp {REPOSITORY}/configs/scaling/* .", nutcracker.display());
    hosts[2].run_script(&install_script);
    jobs.push(hosts[2].start_script(&proxy_script));
    wait_until("the proxy reaches both shards", || {
        hosts[2].try_call(22121, Some(password), "DEL 0:k 1:k 2:k 3:k 4:k 5:k 6:k 7:k") == Some(Value::Int(0))
    });

    let program = format!(
        "import redis\npassword = '{password}'\n{redis_py}print(sum(client.incr(f'{{n}}:k') for n in range(8)))"
    );
    assert_eq!(start_python(&hosts[2], &program).wait_for_success(), "8\n");
    for (index, port) in shards {
        assert_ne!(hosts[index].try_call(port, Some(password), "DBSIZE"), Some(Value::Int(0)));
    }
}
