//! Publish and subscribe.

use kvd_resp::Args;

use crate::dispatch::command::EngineHandler;
use crate::session::clients::ReplyMode;
use crate::session::pubsub::SubscriptionKind::{self, Channel, Pattern, Shard};
use crate::{Command, Engine, Error, Glob, Result};

/// The channel on which sentinels discover each other.
pub const HELLO_CHANNEL: &[u8] = b"__sentinel__:hello";

const fn define_pubsub_command(name: &'static str, arity: isize, handler: EngineHandler) -> Command {
    Command::engine(name, arity, handler).pubsub().allow_loading_and_stale()
}

const fn define_subscription_command(name: &'static str, arity: isize, handler: EngineHandler) -> Command {
    define_pubsub_command(name, arity, handler).no_script().allow_subscribed()
}

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    define_subscription_command("subscribe", -2, |engine, args| subscribe(engine, args, Channel)).sentinel()
        .doc("channel [channel ...]", "Subscribes to channels."),
    define_subscription_command("psubscribe", -2, |engine, args| subscribe(engine, args, Pattern)).sentinel()
        .doc("pattern [pattern ...]", "Subscribes to channel patterns."),
    define_subscription_command("ssubscribe", -2, |engine, args| subscribe(engine, args, Shard))
        .doc("shardchannel [shardchannel ...]", "Subscribes to shard channels."),
    define_subscription_command("unsubscribe", -1, |engine, args| unsubscribe(engine, args, Channel)).sentinel()
        .doc("[channel [channel ...]]", "Unsubscribes from channels."),
    define_subscription_command("punsubscribe", -1, |engine, args| unsubscribe(engine, args, Pattern)).sentinel()
        .doc("[pattern [pattern ...]]", "Unsubscribes from channel patterns."),
    define_subscription_command("sunsubscribe", -1, |engine, args| unsubscribe(engine, args, Shard))
        .doc("[shardchannel [shardchannel ...]]", "Unsubscribes from shard channels."),
    define_pubsub_command("publish", 3, |engine, args| publish(engine, args, Channel)).preserves_admission().fast().may_replicate()
        .doc("channel message", "Publishes a message to a channel."),
    define_pubsub_command("spublish", 3, |engine, args| publish(engine, args, Shard)).preserves_admission().fast().may_replicate()
        .doc("shardchannel message", "Publishes a message to a shard channel."),
    Command::container("pubsub", &[
        define_pubsub_command("channels", -2, |engine, args| channels(engine, args, Channel)).doc("[pattern]", "Lists the channels that have subscribers."),
        define_pubsub_command("shardchannels", -2, |engine, args| channels(engine, args, Shard)).doc("[pattern]", "Lists the shard channels that have subscribers."),
        define_pubsub_command("numsub", -2, |engine, args| numsub(engine, args, Channel)).doc("[channel [channel ...]]", "Counts the subscribers of channels."),
        define_pubsub_command("shardnumsub", -2, |engine, args| numsub(engine, args, Shard))
            .doc("[shardchannel [shardchannel ...]]", "Counts the subscribers of shard channels."),
        define_pubsub_command("numpat", 2, numpat).doc("", "Counts the patterns that have subscribers."),
    ]).doc("", "Describes subscriptions."),
];

/// Confirmations are push messages, so they are sent even after CLIENT REPLY OFF.
fn write_confirmation(engine: &mut Engine, kind: SubscriptionKind, action: &str, name: Option<&[u8]>) {
    let [channels, patterns, shards] = engine.client().subscriptions.each_ref().map(|names| names.len());
    let are_replies_off = engine.client().reply_mode != ReplyMode::On;
    let out = if are_replies_off {
        engine.sessions.clients.get_outbox(engine.cx.client_id())
    } else {
        &mut engine.cx.reply
    };
    out.begin_push(3);
    out.write_bulk([["", "p", "s"][kind as usize], action].concat());
    out.write_bulk_or_null(name);
    out.write_count(if kind == Shard { shards } else { channels + patterns });
}

fn subscribe(engine: &mut Engine, args: Args, kind: SubscriptionKind) -> Result {
    for name in args.skip(1).iter() {
        engine.sessions.subscribers.subscribe(
            kind,
            name,
            engine.cx.client_id(),
            &mut engine.sessions.clients[engine.cx.client_id()],
        );
        write_confirmation(engine, kind, "subscribe", Some(name));
    }
    Ok(())
}

fn unsubscribe(engine: &mut Engine, args: Args, kind: SubscriptionKind) -> Result {
    let names: Vec<Vec<u8>> = match args.skip(1) {
        requested_names if requested_names.is_empty() => {
            engine.client().subscriptions[kind as usize].iter().cloned().collect()
        }
        requested_names => requested_names.iter().map(<[u8]>::to_vec).collect(),
    };
    for name in &names {
        engine.sessions.subscribers.unsubscribe(
            kind,
            name,
            engine.cx.client_id(),
            &mut engine.sessions.clients[engine.cx.client_id()],
        );
        write_confirmation(engine, kind, "unsubscribe", Some(name));
    }
    if names.is_empty() {
        write_confirmation(engine, kind, "unsubscribe", None);
    }
    Ok(())
}

fn publish(engine: &mut Engine, args: Args, kind: SubscriptionKind) -> Result {
    if engine.cx.is_replaying() {
        return Ok(engine.cx.reply.write_count(0));
    }
    // Hello messages bypass the commit barrier: sentinels need them most when the group cannot commit.
    let is_hello = &args[1] == HELLO_CHANNEL;
    // A delayed hello may name a sentinel or an address that is gone.
    if is_hello && engine.cx.settings.replica_delay > 0 && engine.cx.is_from_master() {
        return Ok(engine.cx.reply.write_count(0));
    }
    engine.sessions.clients.are_messages_data_independent = is_hello;
    engine.cx.reply.write_count(engine.sessions.subscribers.publish(
        kind,
        &args[1],
        &args[2],
        &mut engine.sessions.clients,
    ));
    engine.sessions.clients.are_messages_data_independent = false;
    if !is_hello {
        engine.cx.db.pending_writes.depend_on_stream();
    }
    if engine.router.is_some() {
        if let Some(listener) = engine.host.listener().filter(|_| !engine.cx.is_from_master()) {
            listener.on_publish(engine, kind == Shard, &args[1], &args[2]);
        }
        return Ok(());
    }
    // Sentinels publish hellos to each member directly. Replicating one would force a full sync on a demoted
    // master.
    if !(is_hello && engine.cx.db.pending_writes.has_members)
        && engine.cx.db.is_replicating()
        && engine.host.replication().is_some_and(|sink| sink.is_stream_shared())
    {
        engine.cx.db.replicate_request();
    }
    Ok(())
}

fn channels(engine: &mut Engine, args: Args, kind: SubscriptionKind) -> Result {
    if args.len() > 3 {
        return Err(Error::subcommand_syntax(args));
    }
    let pattern = Glob::new(args.get(2).unwrap_or(b"*"));
    let mut names: Vec<_> =
        engine.sessions.subscribers.iter_names(kind).filter(|name| pattern.matches(name)).collect();
    // The map's iteration order would leak information about its hash function.
    names.sort_unstable();
    engine.cx.reply.write_bulk_array(names);
    Ok(())
}

fn numsub(engine: &mut Engine, args: Args, kind: SubscriptionKind) -> Result {
    engine.cx.reply.begin_array(args.skip(2).len() * 2);
    for name in args.skip(2).iter() {
        engine.cx.reply.write_bulk(name);
        engine.cx.reply.write_count(engine.sessions.subscribers.count_subscribers(kind, name));
    }
    Ok(())
}

fn numpat(engine: &mut Engine, _: Args) -> Result {
    engine.cx.reply.write_count(engine.sessions.subscribers.iter_names(Pattern).len());
    Ok(())
}
