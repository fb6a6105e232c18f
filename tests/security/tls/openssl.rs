//! Certificates as the `openssl` command makes them, and clients that are built on OpenSSL.

use std::process::Command;

use tempfile::TempDir;

use super::*;

/// `x509 -req` with no extensions gives version 1 until OpenSSL 3.2. Later ones need `req -x509v1`.
const GENERATE_SCRIPT: &str = r#"
    key() { openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out $1.key; }
    root() { openssl req -x509 -key $1.key -subj /CN=${2:-$1} -out $1.crt -addext "basicConstraints=CA:${3:-TRUE}" -config empty; }
    issue() {
        name=$1 ca=$2 extensions=$3; shift 3
        [ -e $name.key ] || key $name
        set -- -CA $ca.crt -CAkey $ca.key -out $name.crt "$@"
        if [ -z "$extensions" ] && openssl req -help 2>&1 | grep -q x509v1; then
            openssl req -x509v1 -key $name.key -subj /CN=$name -config empty "$@"
        else
            echo "$extensions" >extensions
            openssl req -new -key $name.key -subj /CN=$name | openssl x509 -req ${extensions:+-extfile extensions} "$@"
        fi
    }
    : >empty
    openssl genrsa -out ca.key 2048; root ca
    key untrusted; root untrusted ca
    key selfsigned; root selfsigned
    key leaf; root leaf leaf FALSE
    openssl genrsa -traditional -out v1.key 2048; issue v1 ca ''
    openssl x509 -in v1.crt -noout -text | grep -q 'Version: 1'
    issue forged untrusted ''
    issue sha1 ca '' -sha1
    issue v1child v1 ''
    issue leafchild leaf keyUsage=digitalSignature
    issue serveronly ca nsCertType=server
    issue intermediate ca basicConstraints=CA:TRUE
    issue chained intermediate keyUsage=digitalSignature
    cat ca.crt intermediate.crt >bundle.crt
    cat ca.crt selfsigned.crt leaf.crt v1.crt >trusted.crt
    mkdir hashed; cp ca.crt hashed; openssl rehash hashed; cp untrusted.crt hashed
    openssl pkcs8 -topk8 -in v1.key -passout pass:sesame -out encrypted.key
    openssl rsa -traditional -aes128 -in v1.key -passout pass:sesame -out legacy.key
"#;

struct CertificateFiles(TempDir);

impl CertificateFiles {
    fn generate() -> Self {
        let dir = TempDir::new().unwrap();
        let output = Command::new("sh").args(["-ec", GENERATE_SCRIPT]).current_dir(&dir).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Self(dir)
    }

    /// With a plain port too, by which the harness reaches it.
    fn launch_server(&self, tls_port: &Port, flags: &str) -> ServerBuilder {
        // The servers share the certificates' directory.
        let persistence_flags = format!("--dbfilename {tls_port}.rdb --appenddirname {tls_port}");
        let flags = format!(
            "--loglevel verbose --tls-port {tls_port} --tls-replication yes {persistence_flags} {flags}"
        );
        ServerBuilder::server(KVD).args(["--dir".as_ref(), self.0.path()]).args(flags.split(' '))
    }

    fn run_program(&self, program: impl AsRef<std::ffi::OsStr>, args: &[&str]) -> String {
        let output = Command::new(program).args(args).current_dir(&self.0).output().unwrap();
        String::from_utf8_lossy_owned([output.stdout, output.stderr].concat())
    }

    fn can_connect(&self, port: &Port, flags: &str) -> bool {
        let args = format!("--tls -h 127.0.0.1 -p {port} --cacert trusted.crt {flags} PING");
        self.run_program(Peer::Redis.get_tool_path("cli"), &Vec::from_iter(args.split_whitespace()))
            == "PONG\n"
    }
}

const V1_CERTIFICATE_FLAGS: &str = "--tls-cert-file v1.crt --tls-key-file v1.key";

fn format_client_flags(name: &str) -> String {
    format!("--cert {name}.crt --key {name}.key")
}

#[test]
#[ignore = "needs openssl and Redis"]
fn client_certificates_are_verified_as_openssl_does() {
    let files = CertificateFiles::generate();
    let port = Port::reserve();
    let server =
        files.launch_server(&port, &format!("{V1_CERTIFICATE_FLAGS} --tls-ca-cert-file trusted.crt")).start();
    for protocol in ["TLSv1.2", "TLSv1.3"] {
        server.connect().assert_reply(&format!("CONFIG SET tls-protocols {protocol}"), "OK");
        for name in ["v1", "selfsigned", "leaf"] {
            assert!(files.can_connect(&port, &format_client_flags(name)), "{name}");
        }
        for (name, reason) in [
            ("forged", "is of X.509 version 1, and not signed directly"),
            ("v1child", "is of X.509 version 1, and not signed directly"),
            ("sha1", "such as SHA-1"),
            ("leafchild", "is signed by a certificate that is not a CA"),
            ("serveronly", "is not valid for its role"),
            ("intermediate", "is a CA certificate"),
        ] {
            let log_offset = server.read_log().len();
            assert!(!files.can_connect(&port, &format_client_flags(name)), "{name}");
            wait_until(reason, || server.read_log()[log_offset..].contains(reason));
        }
        assert!(!files.can_connect(&port, ""));
    }
    server
        .connect()
        .assert_reply("CONFIG SET tls-auth-clients optional tls-ciphersuites TLS_AES_128_GCM_SHA256", "OK");
    assert!(files.can_connect(&port, ""));
    assert!(!files.can_connect(&port, "--tls-ciphersuites TLS_AES_256_GCM_SHA384"));

    server.connect().assert_reply("CONFIG SET tls-ca-cert-file '' tls-ca-cert-dir hashed", "OK");
    assert!(
        files.can_connect(&port, &format_client_flags("v1"))
            && !files.can_connect(&port, &format_client_flags("forged"))
    );
}

#[test]
#[ignore = "needs openssl and Redis"]
fn openssl_generated_files_work_for_clients_and_replication() {
    let files = CertificateFiles::generate();
    for flags in [
        "--tls-cert-file v1.crt --tls-key-file encrypted.key --tls-key-file-pass sesame --tls-ca-cert-file ca.crt",
        "--tls-cert-file selfsigned.crt --tls-key-file selfsigned.key --tls-ca-cert-file selfsigned.crt",
        "--tls-cert-file chained.crt --tls-key-file chained.key --tls-ca-cert-file bundle.crt",
        "--tls-cert-file serveronly.crt --tls-key-file serveronly.key --tls-ca-cert-file ca.crt \
         --tls-client-cert-file v1.crt --tls-client-key-file v1.key",
    ] {
        let ports = [Port::reserve(), Port::reserve()];
        let _master = files.launch_server(&ports[0], flags).start();
        files
            .launch_server(&ports[1], &format!("{flags} --replicaof 127.0.0.1 {}", ports[0]))
            .start()
            .wait_for_master_link();
        assert!(
            files.can_connect(
                &ports[0],
                &format_client_flags(if flags.contains("selfsigned") { "selfsigned" } else { "v1" })
            ),
            "{flags}"
        );
    }
    for (key, reason) in [
        ("encrypted.key", "no passphrase is set"),
        ("encrypted.key --tls-key-file-pass hunter", "the passphrase does not decrypt the key"),
        ("legacy.key --tls-key-file-pass sesame", "convert it with 'openssl pkcs8 -topk8'"),
    ] {
        let flags = format!("--tls-cert-file v1.crt --tls-ca-cert-file ca.crt --tls-key-file {key}");
        let message = files.launch_server(&Port::reserve(), &flags).expect_startup_failure();
        assert!(message.contains(reason) && !message.contains("hunter"), "{message}");
    }
}

#[test]
#[ignore = "needs openssl, and Python with tests/clients/requirements.txt installed"]
fn redis_py_connects() {
    let files = CertificateFiles::generate();
    let port = Port::reserve();
    let _server =
        files.launch_server(&port, &format!("{V1_CERTIFICATE_FLAGS} --tls-ca-cert-file ca.crt")).start();
    let script = format!(
        "import redis
client = redis.Redis('127.0.0.1', {port}, ssl=True, ssl_check_hostname=False, ssl_cert_reqs='none', ssl_certfile='v1.crt', ssl_keyfile='v1.key')
client.set('k', 'v' * 5_000_000)
print(len(client.get('k')))"
    );
    assert_eq!(
        files.run_program(std::env::var("KVD_PYTHON").unwrap_or("python3".into()), &["-c", &script]),
        "5000000\n"
    );
}
