//! Encodes the monitor's requests as the commands that Redis Sentinel sends, and decodes their replies.

use kvd_failover::{
    Call, CallError, Endpoint, HELLO_CHANNEL, Hello, MasterDownResponse, PeerInfo, ProcessIdentity, Reply,
    Request, SentinelId, ServerInfo, Vote,
};
use kvd_resp::Value;

const MIN_REPLICAS: &str = "min-replicas-to-write";

pub(super) type CommandArgs = Vec<String>;

fn to_args(args: &[&str]) -> CommandArgs {
    args.iter().map(|&arg| arg.to_owned()).collect()
}

/// Returns the commands for `call`. `announced_address` is this sentinel's address.
pub(super) fn encode_call(call: &Call, announced_address: &Endpoint) -> Vec<CommandArgs> {
    let get_master_command = || to_args(&["SENTINEL", "get-master-addr-by-name", &call.group]);
    let command = match &call.request {
        Request::Ping => to_args(&["PING"]),
        Request::Info => to_args(&["INFO"]),
        Request::Hello(payload) => to_args(&[
            "PUBLISH",
            HELLO_CHANNEL,
            &Hello { sender: announced_address.clone(), payload: payload.clone() }.to_string(),
        ]),
        Request::ReplicaOf(master) => {
            let transaction = [to_args(&["MULTI"]), build_role_command(master.as_ref())]
                .into_iter()
                .chain(build_follow_up_commands());
            return transaction.chain([to_args(&["EXEC"])]).collect();
        }
        Request::IsMasterDown(request) => to_args(&[
            "SENTINEL",
            "is-master-down-by-addr",
            &request.master.host,
            &request.master.port.to_string(),
            &request.epoch.to_string(),
            request.candidate.as_ref().map(SentinelId::as_str).unwrap_or("*"),
        ]),
        Request::GetMasterAddress => get_master_command(),
        // A Redis leader reports the new epoch in MASTER at once, but the new address only after the
        // failover.
        Request::GetPeerInfo => {
            return vec![
                to_args(&["SENTINEL", "myid"]),
                to_args(&["SENTINEL", "master", &call.group]),
                get_master_command(),
            ];
        }
        Request::GetConfiguration => to_args(&["SENTINEL", "record", &call.group]),
        Request::PauseWrites(duration) => {
            return vec![
                to_args(&["CLIENT", "PAUSE", &duration.as_millis().to_string(), "WRITE"]),
                to_args(&["INFO"]),
            ];
        }
        Request::UnpauseWrites => to_args(&["CLIENT", "UNPAUSE"]),
        Request::KillScript => return vec![to_args(&["SCRIPT", "KILL"]), to_args(&["FUNCTION", "KILL"])],
        Request::IsMasterAuthMissing => to_args(&["CONFIG", "GET", "masterauth"]),
        Request::GetMinReplicas => to_args(&["CONFIG", "GET", MIN_REPLICAS]),
    };
    vec![command]
}

/// Uses `SLAVEOF`, which is the name that ACLs written for Redis Sentinel allow.
pub(super) fn build_role_command(master: Option<&Endpoint>) -> CommandArgs {
    match master {
        Some(master) => to_args(&["SLAVEOF", &master.host, &master.port.to_string()]),
        None => to_args(&["SLAVEOF", "NO", "ONE"]),
    }
}

/// Persists the role, and disconnects the server's clients so that they query the sentinels again.
pub(super) fn build_follow_up_commands() -> [CommandArgs; 3] {
    let kill_clients = |client_type| to_args(&["CLIENT", "KILL", "TYPE", client_type]);
    [to_args(&["CONFIG", "REWRITE"]), kill_clients("normal"), kill_clients("pubsub")]
}

/// A server in protected mode replies to any command with this error, and closes the connection.
pub(super) fn is_protected_mode_error(error: &str) -> bool {
    get_error_code(error) == "DENIED"
}

fn is_auth_error(error: &str) -> bool {
    ["NOAUTH", "WRONGPASS", "NOPERM"].contains(&get_error_code(error))
}

fn get_error_code(error: &str) -> &str {
    error.split(' ').next().unwrap_or_default()
}

pub(super) fn decode_replies(request: &Request, replies: &[Value]) -> Result<Reply, CallError> {
    let unexpected_reply = || CallError::Unavailable("unexpected reply".into());
    if let (Request::PauseWrites(_), [Value::Error(error), ..]) = (request, replies) {
        return Ok(Reply::Rejected(error.clone()));
    }
    let value = replies.last().ok_or_else(unexpected_reply)?;
    let reply = match (request, value) {
        // If the server does not allow CONFIG GET, masterauth is assumed to be set.
        (Request::IsMasterAuthMissing, _) => {
            Some(Reply::Boolean(value.get_field("masterauth").and_then(Value::as_bytes) == Some(b"")))
        }
        (Request::GetMinReplicas, _) => {
            let count = value.get_field(MIN_REPLICAS).and_then(|count| count.as_str()?.parse().ok());
            Some(count.map_or(Reply::Ok, Reply::Integer))
        }
        // The server is running, and will serve again without a failover.
        (Request::Ping, Value::Error(error))
            if ["LOADING", "MASTERDOWN"].contains(&get_error_code(error)) =>
        {
            Some(Reply::Ok)
        }
        (_, Value::Error(error)) if is_auth_error(error) => {
            return Err(CallError::LoginRefused(error.clone()));
        }
        (Request::ReplicaOf(_), Value::Error(error)) => Some(Reply::Rejected(error.clone())),
        (_, Value::Error(error)) => return Err(CallError::Unavailable(error.clone())),
        (Request::Ping, _) => (value.as_str() == Some("PONG")).then_some(Reply::Ok),
        (Request::Info | Request::PauseWrites(_), _) => {
            let text = String::from_utf8_lossy(value.as_bytes().unwrap_or_default());
            ServerInfo::parse(&text).map(|info| Reply::Info(Box::new(info)))
        }
        (Request::ReplicaOf(_), Value::Array(results)) => {
            return results
                .get(..1)
                .map_or(Ok(Reply::Ok), |first_result| decode_replies(request, first_result));
        }
        (Request::Hello(_) | Request::ReplicaOf(_) | Request::UnpauseWrites | Request::KillScript, _) => {
            Some(Reply::Ok)
        }
        (Request::GetPeerInfo, _) => Some(parse_peer_info(replies).map_or(Reply::Ok, Reply::PeerInfo)),
        (Request::GetConfiguration, _) => {
            value.as_bytes().and_then(|json| serde_json::from_slice(json).ok()).map(Reply::Configuration)
        }
        (Request::IsMasterDown(_), _) => parse_master_down_response(value).map(Reply::MasterDown),
        (Request::GetMasterAddress, _) => Some(Reply::MasterAddress(parse_address(value))),
    };
    reply.ok_or_else(unexpected_reply)
}

fn parse_peer_info(replies: &[Value]) -> Option<PeerInfo> {
    let [id, group, master] = replies else { return None };
    let config_epoch = group.get_field("config-epoch")?.as_str()?.parse().ok()?;
    let get_text = |name| group.get_field(name).and_then(Value::as_str);
    Some(PeerInfo {
        id: id.as_str().and_then(SentinelId::parse),
        master: parse_address(master)?,
        config_epoch,
        process: get_text("sentinel-process").and_then(ProcessIdentity::parse),
        is_voter: get_text("voter") == Some("1"),
    })
}

fn parse_master_down_response(value: &Value) -> Option<MasterDownResponse> {
    let [down_flag, leader, epoch] = value.as_list()? else { return None };
    // `*` means no vote, and is not a valid id.
    let leader = SentinelId::parse(leader.as_str()?);
    Some(MasterDownResponse {
        is_down: down_flag.as_i64()? == 1,
        vote: Vote { epoch: epoch.as_i64()?.try_into().ok()?, leader },
    })
}

fn parse_address(value: &Value) -> Option<Endpoint> {
    let [host, port] = value.as_list()? else { return None };
    Endpoint::parse(host.as_str()?, port.as_str()?)
}

/// Parses the hello in a pub/sub message.
pub(super) fn parse_hello(message: &Value) -> Option<Hello> {
    let [_kind, _channel, text] = message.as_list()? else { return None };
    Hello::parse(text.as_str()?)
}
