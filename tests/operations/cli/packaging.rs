use super::*;

#[test]
fn man_pages_and_completions_cover_the_subcommands() {
    let directory = tempfile::tempdir().unwrap();
    for (program, page, flag) in
        [(KVD, "kvd-cli.1", "bigkeys"), (KVSENTINEL, "kvsentinel-status.1", "cacert")]
    {
        capture_stdout(Command::new(program).arg("man").arg(directory.path()).env("KVD_PASSWORD", "hush"));
        let page = std::fs::read_to_string(directory.path().join(page)).unwrap();
        assert!(page.contains(flag) && !page.contains("hush"), "{page}");
        for shell in ["bash", "zsh", "fish"] {
            assert!(capture_stdout(Command::new(program).args(["completions", shell])).contains(flag));
        }
    }
}

#[test]
#[ignore = "needs cargo-deb and dpkg-dev"]
fn packaged_binaries_accept_packaged_configs() {
    let directory = tempfile::tempdir().unwrap();
    let package = directory.path().join("kvd.deb");
    let root = directory.path().join("root");
    let mut build_command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/build-deb"));
    build_command.arg("--binaries").arg(std::path::Path::new(KVD).parent().unwrap());
    capture_stdout(build_command.args(["--fast", "--output"]).arg(&package));
    capture_stdout(Command::new("dpkg-deb").arg("--raw-extract").args([&package, &root]));
    for file in [
        "DEBIAN/postinst",
        "lib/systemd/system/kvd.service",
        "lib/systemd/system/kvsentinel.service",
        "usr/share/man/man1/kvd-cli.1.gz",
        "usr/share/bash-completion/completions/kvsentinel",
        "usr/share/doc/kvd/configuration.md.gz",
    ] {
        assert!(root.join(file).is_file(), "{file}");
    }
    let conffiles = std::fs::read_to_string(root.join("DEBIAN/conffiles")).unwrap();
    for (program, config) in [("kvd", "etc/kvd/kvd.conf"), ("kvsentinel", "etc/kvd/sentinel.conf")] {
        assert!(conffiles.contains(config), "{conffiles}");
        // The directory that `dir` names exists only after installation.
        let text = std::fs::read_to_string(root.join(config)).unwrap();
        std::fs::write(root.join(config), text.replace(&format!("dir /var/lib/{program}\n"), "")).unwrap();
        capture_stdout(
            Command::new(root.join("usr/bin").join(program))
                .args(["--check-config", config])
                .current_dir(&root),
        );
    }
}
