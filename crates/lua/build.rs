//! Builds Lua 5.1 with `src/vm/overrides.h`.

#[allow(unsafe_code)]
fn main() {
    println!("cargo::rerun-if-changed=src/vm/overrides.h");
    println!("cargo::rerun-if-env-changed=CFLAGS");
    // `lua_src` takes compiler flags only from the environment.
    let flags = std::env::var("CFLAGS").unwrap_or_default() + " -Isrc/vm -DLUA_USER_H=<overrides.h>";
    // SAFETY: this process has no other thread.
    unsafe { std::env::set_var("CFLAGS", flags) };
    lua_src::Build::new().build(lua_src::Lua51).print_cargo_metadata();
}
