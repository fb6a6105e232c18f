//! Exports the symbols in `crates/modules/src/api/linked_symbols.rs` from `kvd`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        for symbol in ["VM_ReplyRaw", "VM_CallArgvAbort", "moduleCallArgv"] {
            println!("cargo::rustc-link-arg-bin=kvd=-Wl,--export-dynamic-symbol={symbol}");
        }
    }
}
