//! What `cargo bench` runs. It belongs to the root package, so that cargo builds `kvd` for it, and so
//! that `cargo install --git` finds only one package with binaries.

fn main() -> anyhow::Result<()> {
    kvd_bench::main(env!("CARGO_BIN_EXE_kvd").as_ref())
}
