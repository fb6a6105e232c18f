//! The settings that modules register.

use crate::build_module;
use crate::common::*;
use crate::prepare_kvd_with_module;

#[test]
fn config_set_validates_and_is_atomic() {
    prepare_kvd_with_module("settings").start().connect().assert_transcript(
        "CONFIG GET settings.*l* => ['settings.enabled', 'yes', 'settings.colors', 'red', 'settings.low', '0', 'settings.label', 'none']
         CONFIG GET settings.h* => []
         CONFIG GET SETTINGS.hidden => ['settings.hidden', '7']
         CONFIG SET settings.colors 'blue red' limit-top 2kb maxclients 50 => OK
         CONFIG GET settings.colors limit-* => ['settings.colors', 'red blue', 'limit-high', '2048', 'limit-top', '2048']
         CONFIG SET settings.colors pink => -ERR ... must be one of the following: none, red, green, blue
         CONFIG SET settings.low -6 => -ERR ...'settings.low') - argument must be between -5 and 5000 inclusive
         CONFIG SET settings.fixed yes => -ERR ... can't set immutable config
         CONFIG SET settings.guarded yes => -ERR ... can't set protected config
         CONFIG SET limit-top 1 limit-high 2 => -ERR ... duplicate parameter
         # The setter, the apply callback and a built-in setting each fail.
         CONFIG SET settings.enabled no maxclients 60 settings.label reserved => -ERR ... the label is reserved
         CONFIG SET settings.enabled no maxclients 60 settings.low 3000 => -ERR ... low exceeds high
         CONFIG SET settings.enabled no maxclients x => -ERR ...
         CONFIG GET maxclients settings.enabled settings.low => ['maxclients', '50', 'settings.enabled', 'yes', 'settings.low', '0']
         CONFIG SET settings.low 3000 limit-high 4000 => OK",
    );
}

#[test]
fn module_reads_and_changes_any_setting() {
    prepare_kvd_with_module("settings").start().connect().assert_transcript(
        "SETTINGS.TYPE masteruser => 0
         SETTINGS.TYPE appendfsync => 1
         SETTINGS.TYPE maxmemory => 2
         SETTINGS.TYPE appendonly => 3
         SETTINGS.TYPE settings.colors => 1
         SETTINGS.TYPE missing => nil
         SETTINGS.SET maxclients 70 => '70'
         SETTINGS.SET settings.low 9 => '9'
         SETTINGS.SET settings.low 4000 => '... low exceeds high'
         SETTINGS.SET appendonly 1 => nil",
    );
}

#[test]
fn config_files_are_loaded_and_rewritten() {
    let path = build_module("settings").display().to_string();
    for (name, contents) in [
        (
            "kvd.conf",
            format!("limit-top 2kb\nsettings.fixed yes\nsettings.colors red blue\nloadmodule {path}\n"),
        ),
        (
            "kvd.yaml",
            format!("limit-top: 2kb\nsettings.fixed: true\nsettings.colors: red blue\nloadmodule: {path}\n"),
        ),
    ] {
        let mut server =
            prepare_kvd().config(name, contents).args(["--enable-module-command", "yes"]).start();
        server.connect().assert_transcript(
            r#"CONFIG GET settings.fixed settings.colors => ['settings.fixed', 'yes', 'settings.colors', 'red blue']
               CONFIG SET settings.label "a \"b\" #c" settings.colors green => OK
               CONFIG REWRITE => OK"#,
        );
        let rewritten = server.read_file(name);
        assert!(rewritten.contains(" 2kb\n") && !rewritten.contains("settings.low"), "{rewritten}");
        server.restart();
        server.connect().assert_transcript(
            r#"CONFIG GET settings.colors limit-high settings.label => ['settings.colors', 'green', 'limit-high', '2048', 'settings.label', 'a "b" #c']
               MODULE UNLOAD settings => OK
               CONFIG GET settings.* => []
               CONFIG REWRITE => OK"#,
        );
        server.restart();
        server.connect().assert_reply("CONFIG GET settings.* limit-*", "[]");
    }
}

#[test]
fn module_takes_over_a_built_in_name_with_its_configured_value() {
    let contents = "bf-initial-size 8\nvset-force-single-threaded-execution yes\n";
    let mut server = prepare_kvd_with_module("settings").config("kvd.conf", contents).start();
    server.connect().assert_transcript(
        "CONFIG GET bf-init* vset-* => ['vset-force-single-threaded-execution', 'yes', 'bf-initial-size', '8']
         CONFIG SET bf-initial-size 10 => -ERR ... must be between 0 and 9 inclusive
         CONFIG SET bf-initial-size 7 vset-force-single-threaded-execution no => OK
         CONFIG REWRITE => OK",
    );
    server.restart();
    let expected = "['vset-force-single-threaded-execution', 'no', 'bf-initial-size', '7']";
    server.connect().assert_reply("CONFIG GET bf-init* vset-*", expected);
}

#[test]
fn loadex_sets_initial_values() {
    let path = build_module("settings").display().to_string();
    start_kvd(&["--enable-module-command", "yes"]).connect().assert_transcript(&format!(
        "MODULE LOADEX {path} CONFIG settings.low 9999 => -ERR Error loading module...
         MODULE LOADEX {path} CONFIG settings.typo 1 => -ERR ... module settings has no setting 'settings.typo'
         CONFIG GET settings.* => []
         MODULE LOADEX {path} CONFIG settings.fixed no CONFIG settings.fixed yes => OK
         CONFIG GET settings.fixed => ['settings.fixed', 'yes']"
    ));
}

#[test]
fn invalid_directives_prevent_the_start_and_are_named_without_values() {
    for (builder, name, expected) in [
        (
            prepare_kvd(),
            "--settings.label",
            "'settings.label': Module Configuration detected without loadmodule",
        ),
        (
            prepare_kvd_with_module("settings"),
            "--requirepas",
            "no loaded module defines either: requirepas (did you mean 'requirepass'?)",
        ),
        (prepare_kvd_with_module("settings"), "--settings.low", "settings.low : argument couldn't be parsed"),
    ] {
        let log = builder.args([name, "hunter2"]).expect_startup_failure();
        assert!(log.contains(expected) && !log.contains("hunter2"), "{log}");
    }
}

#[test]
fn check_config_rejects_a_misspelt_directive_and_lists_those_that_a_module_may_define() {
    let run_check = |directives: &str| {
        let builder = prepare_kvd().file("kvd.conf", format!("loadmodule any.so\n{directives}"));
        let mut command = std::process::Command::new(KVD);
        let output =
            command.args(["--check-config", "kvd.conf"]).current_dir(builder.dir()).output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    let (is_valid, output) = run_check("cf-initial-size 8\nsearch-timeout 5\njson.max-path-limit 9\n");
    assert!(
        is_valid && output.contains(": cf-initial-size, json.max-path-limit, search-timeout"),
        "{output}"
    );
    let (is_valid, output) = run_check("cf-initial-size 8\nmaxmemroy 1gb\n");
    assert!(
        !is_valid && output.contains("kvd.conf:3: ") && output.contains("did you mean 'maxmemory'?"),
        "{output}"
    );
}
