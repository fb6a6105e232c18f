//! Saving the data set to a file, loading it from one, and deleting it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use kvd_engine::{CallOptions, Libraries, LoadingSource, REDIS_VERSION, Role};
use kvd_resp::OwnedArgs;
use kvd_storage::rdb::{self, Header, Writer};
use libc::{EINVAL, EIO, ENOTSUP};

use super::data_types::persistence::{load_module_data, save_aux_records};
use super::events::report_loading;
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "RdbStreamCreateFromFile" => create_stream,
        "RdbStreamFree" => free_stream,
        "RdbSave" => save_rdb,
        "RdbLoad" => load_rdb,
        "ResetDataset" => reset_dataset,
    },
    ..Subject::EMPTY
};

struct RdbStream(PathBuf);

unsafe extern "C" fn create_stream(file_name: *const c_char) -> Box<RdbStream> {
    // SAFETY: the module passes a C string.
    Box::new(RdbStream(OsStr::from_bytes(unsafe { borrow_c_string(file_name) }).into()))
}

extern "C" fn free_stream(_stream: Option<Box<RdbStream>>) {}

/// Runs `operation` on the file of `stream`, which is relative to `dir`, and sets `errno`.
fn run_on_file(
    stream: Option<&RdbStream>,
    flags: c_int,
    action: &str,
    operation: fn(&mut Engine, &Path) -> io::Result<()>,
) -> c_int {
    let Some(stream) = stream.filter(|_| flags == 0) else { return fail_with(EINVAL) };
    let result = with_engine(|engine| {
        let path = engine.settings().dir.join(&stream.0);
        engine.platform().scheduler.enter_blocking_section();
        operation(engine, &path).map_err(|error| {
            tracing::warn!("a module cannot {action} {}: {error}", path.display());
            error.raw_os_error().unwrap_or(if error.kind() == io::ErrorKind::Unsupported {
                ENOTSUP
            } else {
                EIO
            })
        })
    });
    let errno = result.unwrap_or(Err(EINVAL)).err();
    set_errno(errno.unwrap_or(0));
    to_status(errno.is_none())
}

extern "C" fn save_rdb(_ctx: Option<&Context>, stream: Option<&RdbStream>, flags: c_int) -> c_int {
    run_on_file(stream, flags, "save", write_file)
}

extern "C" fn load_rdb(_ctx: Option<&Context>, stream: Option<&RdbStream>, flags: c_int) -> c_int {
    run_on_file(stream, flags, "load", read_file)
}

fn write_file(engine: &mut Engine, path: &Path) -> io::Result<()> {
    let file = kvd_atomic_file::create_replacement(path)?;
    let mut header = Header {
        module_aux: save_aux_records(engine),
        functions: engine.collect_library_sources(),
        is_compressed: engine.settings().rdbcompression,
        has_checksum: engine.settings().rdbchecksum,
        ..Header::from_keyspace(engine.db().keyspace())
    };
    header.push_aux("redis-ver", REDIS_VERSION);
    // `rdb_save` may change a value.
    engine.db_mut().preserve_module_values();
    let mut writer = Writer::new(file, &header)?;
    for (db, database) in engine.db().keyspace().databases().iter().enumerate() {
        database.iter().try_for_each(|entry| writer.write_entry(db, &entry.to_serializable(db)))?;
    }
    writer.finish()?.commit()
}

/// The new data is replicated as commands, so that the AOF and the members have it before the module's reply is sent.
fn read_file(engine: &mut Engine, path: &Path) -> io::Result<()> {
    let refuse = |cause| Err(io::Error::new(io::ErrorKind::Unsupported, cause));
    if engine.role() != Role::Master || engine.settings().cluster_enabled {
        return refuse("this server is a replica or a cluster node");
    }
    let source = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut loaded = rdb::load(source, engine.build_load_options()).map_err(io::Error::other)?;
    if engine.db().is_replicating() && loaded.module_aux.iter().any(|aux| !aux.is_empty()) {
        return refuse("it has a module's auxiliary data, which no command can pass to the AOF or a replica");
    }
    let libraries = Libraries::load(std::mem::take(&mut loaded.functions), rand::random())
        .map_err(|error| io::Error::other(error.to_string()))?;
    report_loading(engine, LoadingSource::Snapshot, |engine| {
        load_module_data(engine, &mut loaded).map_err(io::Error::other)?;
        engine.replace_libraries(libraries);
        engine.replace_keyspace(loaded.keyspace);
        engine.replicate_dataset();
        Ok(())
    })
}

/// Unlike in Redis, the flush is replicated.
extern "C" fn reset_dataset(_restarts_aof: c_int, is_async: c_int) {
    let mut request = OwnedArgs::default();
    request.push(b"FLUSHALL");
    request.push(if is_async == 0 { b"SYNC" } else { b"ASYNC" });
    let options = CallOptions { is_replicated: true, ..CallOptions::default() };
    if let Some(Err(error)) = with_engine(|engine| engine.call_for_module(request.as_args(), &options)) {
        tracing::warn!("a module's ResetDataset was rejected: {}", error.error);
    }
}
