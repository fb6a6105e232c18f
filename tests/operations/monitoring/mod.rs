//! The HTTP listener, and the alert rules and dashboard that rely on it.

mod health;
mod metrics;
mod page;
mod readiness;

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::common::*;

/// A name that would break out of HTML and of a Prometheus label.
const GROUP_NAME: &str = r#"<img/src=x>&"\"#;
const PASSWORD: &str = "open-sesame";

/// A daemon with its HTTP listener on.
struct HttpNode {
    server: Server,
    http_port: Port,
}

impl HttpNode {
    fn start(builder: ServerBuilder) -> Self {
        let http_port = Port::reserve();
        HttpNode { server: builder.args(["--http-port", &http_port.to_string()]).start(), http_port }
    }

    /// Returns the complete response, which is empty if the connection is reset.
    fn send_request(&self, request: &str) -> String {
        let mut stream = TcpStream::connect(self.http_port.address()).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut response = String::new();
        let _ = stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut response));
        response
    }

    /// The status code, a space and the body.
    fn get(&self, path: &str) -> String {
        let response = self.send_request(&format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n"));
        let (head, body) = response.split_once("\r\n\r\n").expect(&response);
        format!("{} {body}", &head[9..12])
    }

    /// Waits until the response for `path` contains `text`, and returns its body.
    #[track_caller]
    fn wait_for_response(&self, path: &str, text: &str) -> String {
        wait_for(&format!("{path} gives {text:?}"), || {
            Some(self.get(path)).filter(|response| response.contains(text))
        })
        .split_off(4)
    }
}

/// A master, its replica and one sentinel.
fn start_group() -> [HttpNode; 3] {
    let create_server = || ServerBuilder::server(KVD).password(PASSWORD).args(["--masterauth", PASSWORD]);
    let master = HttpNode::start(create_server());
    let replica = HttpNode::start(create_server().replica_of(&master.server));
    replica.wait_for_response("/health/replica", "200 ok");
    let name = kvd_resp::quote(GROUP_NAME.as_bytes());
    let port = master.server.port();
    // A stall of the machine must cause no failover.
    let config = format!(
        "sentinel monitor {name} 127.0.0.1 {port} 1\nsentinel auth-pass {name} {PASSWORD}\n\
         sentinel down-after-milliseconds {name} 5000\n"
    );
    let sentinel = HttpNode::start(ServerBuilder::new(KVSENTINEL).config("sentinel.conf", config));
    sentinel.wait_for_response("/metrics", &format_sample("replicas_ready", 1));
    sentinel.wait_for_response("/metrics", &format_sample("members", 2));
    sentinel.wait_for_response("/metrics", &format_sample("protected", 1));
    [master, replica, sentinel]
}

fn format_sample(name: &str, value: u32) -> String {
    format!("\nkvsentinel_{name}{{group=\"<img/src=x>&\\\"\\\\\"}} {value}\n")
}

/// Like [`start_group`], and then switches over from the first node to the second.
fn start_group_and_switch_over() -> [HttpNode; 3] {
    let [old_master, new_master, sentinel] = start_group();
    wait_until("the master is replaced", || {
        let has_switched = new_master.get("/health/master").starts_with("200");
        if !has_switched {
            sentinel.server.connect().call_args(&[
                "SENTINEL",
                "FAILOVER",
                GROUP_NAME,
                "TO",
                "127.0.0.1",
                &new_master.server.port().to_string(),
            ]);
        }
        has_switched
    });
    old_master.wait_for_response("/health/replica", "200 ok");
    sentinel.wait_for_response("/metrics", "kvsentinel_last_failover_duration_seconds{");
    [old_master, new_master, sentinel]
}
