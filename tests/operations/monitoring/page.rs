use std::process::Command;

use super::*;

#[test]
fn status_page_shows_failover_escapes_markup_and_omits_secrets() {
    let [old_master, new_master, sentinel] = start_group_and_switch_over();
    let page = sentinel.wait_for_response("/", "Healthy");
    let switchover_text = format!("{} → {}", old_master.server.address(), new_master.server.address());
    for text in ["<h2>&lt;img/src=x&gt;&amp;&quot;\\</h2>", &switchover_text, "+switch-master"] {
        assert!(page.contains(text), "no {text} in:\n{page}");
    }
    assert!(
        !page.contains("<img") && !page.contains(PASSWORD) && !sentinel.get("/metrics").contains(PASSWORD)
    );
    drop(old_master);
    sentinel.wait_for_response("/", "No replica can be promoted");
}

#[test]
#[ignore = "needs Chromium, unshare and ip"]
fn browser_renders_page_without_console_errors() {
    // The test runs itself again in a network namespace, where the browser can reach nothing else.
    if std::env::var_os("KVD_ISOLATED").is_none() {
        let mut command = Command::new("unshare");
        command.args([
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            r#"ip link set lo up && exec "$0" --ignored browser_renders_page"#,
        ]);
        let output = command.arg(std::env::current_exe().unwrap()).env("KVD_ISOLATED", "1").output().unwrap();
        let text = String::from_utf8_lossy_owned([output.stdout, output.stderr].concat());
        return assert!(text.contains("ok. 1 passed"), "{text}");
    }
    let [_old_master, _new_master, sentinel] = start_group_and_switch_over();
    let profile = tempfile::tempdir().unwrap();
    let mut browser = Command::new(std::env::var_os("KVD_CHROMIUM").unwrap_or("chromium".into()));
    // In the namespace it is root, and would not start with its sandbox.
    browser.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
    ]);
    browser.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--enable-logging=stderr",
    ]);
    browser.args([
        "--virtual-time-budget=3000",
        "--dump-dom",
        &format!("--user-data-dir={}", profile.path().display()),
    ]);
    let output = browser.arg(format!("http://{}/", sentinel.http_port.address())).output().unwrap();
    let [page, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        page.contains("<h2>&lt;img/src=x&gt;&amp;\"\\</h2>") && page.contains("+switch-master"),
        "{page}\n{log}"
    );
    assert!(page.contains("role=\"alert\" hidden"), "the refresh failed:\n{page}");
    assert!(!log.contains("CONSOLE"), "{log}");
}
