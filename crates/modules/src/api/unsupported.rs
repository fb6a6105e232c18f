//! The functions of Redis and Valkey that kvd lacks. Few modules test them for null, so each exists, fails, and logs
//! its name.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use crate::prelude::*;

/// Logs the first call of the function `name`. The line is flushed, because the module may not survive the failure.
pub(super) fn report_unsupported_call(name: &'static str) {
    static REPORTED_NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    if REPORTED_NAMES.lock().insert(name) {
        tracing::warn!("a module has called {name}, which kvd does not support");
        kvd_runtime::flush_log();
    }
}

/// Each function ignores its arguments, and returns the given integer or pointer value. The caller cleans up the
/// arguments in the C calling conventions, so one signature fits all.
macro_rules! failing_exports {
    ($($name:literal => $result:expr,)*) => {
        exports! {$($name => {
            extern "C" fn report_and_fail() -> isize {
                report_unsupported_call($name);
                set_errno(libc::ENOTSUP);
                $result as isize
            }
            report_and_fail
        }),*}
    };
}

pub(super) const SUBJECT: Subject = Subject { exports: EXPORTS, ..Subject::EMPTY };

const EXPORTS: &[(&str, *const c_void)] = failing_exports! {
    "Fork" => -1i8,
    "KillForkChild" => ERR,
    "ExitFromChild" => ERR,
    "SendChildHeartbeat" => 0u8,
    "RegisterClusterMessageReceiver" => 0u8,
    "SendClusterMessage" => ERR,
    "SetClusterFlags" => 0u8,
    "GetClusterNodeInfo" => ERR,
    "GetClusterNodesList" => 0u8,
    "FreeClusterNodesList" => 0u8,
    "GetClusterSize" => 0u8,
    "GetMyClusterID" => 0u8,
    "GetClusterNodeInfoForClient" => ERR,
    "ClusterDisableTrim" => ERR,
    "ClusterEnableTrim" => ERR,
    "ClusterPropagateForSlotMigration" => ERR,

    "CreateKeyMetaClass" => -1i8,
    "ReleaseKeyMetaClass" => ERR,
    "GetKeyMeta" => ERR,
    "SetKeyMeta" => ERR,
    "AddPostNotificationJobForKey" => ERR,

    // Both headers declare it, and neither server has it.
    "ReplySetPushLength" => 0u8,
    "RegisterScriptingEngine" => ERR,
    "UnregisterScriptingEngine" => ERR,
    "GetFunctionExecutionState" => 0u8,
    "ScriptingEngineDebuggerFlushLogs" => 0u8,
    "ScriptingEngineDebuggerLog" => 0u8,
    "ScriptingEngineDebuggerLogRespReply" => 0u8,
    "ScriptingEngineDebuggerLogRespReplyStr" => 0u8,
    "ScriptingEngineDebuggerProcessCommands" => 0u8,
};
