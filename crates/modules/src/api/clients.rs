//! Information about clients, and messages to them.

use std::ptr::null_mut;

use kvd_engine::{ClientDetails, ClientKind};

use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "GetClientId" => get_client_number,
        "GetClientInfoById" => get_client_info,
        "GetClientNameById" => get_client_name,
        "SetClientNameById" => set_client_name,
        "GetClientUserNameById" => get_user_name,
        "RedactClientCommandArgument" => redact_argument,
        "PublishMessage" => publish_message::<false>,
        "PublishMessageShard" => publish_message::<true>,
    },
    ..Subject::EMPTY
};

/// Version 1 of the ABI's structure.
#[repr(C)]
pub(crate) struct ClientInfo {
    version: u64,
    flags: u64,
    number: u64,
    /// The IP address, as a C string.
    address: [u8; 46],
    port: u16,
    db: u16,
}

impl ClientInfo {
    pub fn new(details: &ClientDetails) -> Self {
        let client = details.client;
        // In the order of the bits.
        let flags = [
            client.peer.is_tls,
            details.is_subscribed,
            details.is_blocked,
            details.is_tracking,
            details.is_unix,
            details.is_in_transaction,
            details.reads_from_replicas,
            client.kind == ClientKind::Master,
            client.kind == ClientKind::Replica,
            details.is_monitor,
            details.is_internal,
            details.is_authenticated,
            details.is_authenticated,
            details.is_internal,
        ];
        let (host, port) = client.peer.address.rsplit_once(':').unwrap_or_default();
        let mut address = [0; 46];
        address[..45]
            .iter_mut()
            .zip(host.trim_matches(['[', ']']).bytes())
            .for_each(|(slot, byte)| *slot = byte);
        Self {
            version: 1,
            flags: flags.iter().enumerate().map(|(bit, &is_set)| u64::from(is_set) << bit).sum(),
            number: client.number,
            address,
            port: port.parse().unwrap_or(0),
            db: client.db as u16,
        }
    }
}

fn with_client<R>(number: u64, read: impl FnOnce(ClientDetails) -> R) -> Option<R> {
    with_engine(|engine| Some(read(engine.get_client_details(engine.find_client_by_number(number)?))))
        .flatten()
}

extern "C" fn get_client_number(ctx: &Context) -> c_ulonglong {
    ctx.client_number.get()
}

unsafe extern "C" fn get_client_info(output: *mut ClientInfo, number: u64) -> c_int {
    let Some(info) = with_client(number, |details| ClientInfo::new(&details)) else { return ERR };
    // SAFETY: by the ABI contract, `output` is null or a structure of the version in its first field.
    unsafe {
        if !output.is_null() && output.cast::<u64>().read() != info.version {
            return ERR;
        }
        write_optional(output, info);
    }
    OK
}

extern "C" fn get_client_name(ctx: Option<&Context>, number: u64) -> *mut ModuleString {
    let name =
        with_client(number, |details| details.client.name().to_owned()).filter(|name| !name.is_empty());
    name.map_or(null_mut(), |name| create_string(ctx, name.as_bytes()))
}

extern "C" fn set_client_name(number: u64, name: Option<&ModuleString>) -> c_int {
    let name = name.map_or(&[][..], ModuleString::as_bytes);
    match with_engine(|engine| Some(engine.set_client_name(engine.find_client_by_number(number)?, name)))
        .flatten()
    {
        Some(Ok(())) => OK,
        Some(Err(_)) => fail_with(libc::EINVAL),
        None => fail_with(libc::ENOENT),
    }
}

extern "C" fn get_user_name(ctx: Option<&Context>, number: u64) -> *mut ModuleString {
    match with_client(number, |details| details.user_name.map(|name| create_string(ctx, name))) {
        Some(Some(name)) => return name,
        Some(None) => set_errno(libc::ENOTSUP),
        None => set_errno(libc::ENOENT),
    }
    null_mut()
}

extern "C" fn redact_argument(ctx: Option<&Context>, index: c_int) -> c_int {
    let Some(ctx) = ctx.filter(|ctx| (1..ctx.argv().len()).contains(&(index as usize))) else { return ERR };
    ctx.redacted_arguments.update(|mask| mask | 1 << index.min(63));
    OK
}

/// Returns the number of receivers on this server.
extern "C" fn publish_message<const IS_SHARDED: bool>(
    _: Option<&Context>,
    channel: &ModuleString,
    message: &ModuleString,
) -> c_int {
    with_engine(|engine| engine.publish_for_module(IS_SHARDED, channel.as_bytes(), message.as_bytes()))
        .unwrap_or(0) as c_int
}
