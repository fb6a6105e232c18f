//! The CLIENT subcommands for client-side caching.

use kvd_resp::Args;

use super::client::{define_connection_command, parse_on_off};
use crate::parse::{self, to_keyword, truncate_for_error};
use crate::session::tracking::{TrackingMode, TrackingOptions};
use crate::{Command, Engine, Error, Result, err};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[Command::container("client", &[
    define_connection_command("tracking", -3, tracking)
        .doc("<ON | OFF> [REDIRECT client-id] [PREFIX prefix [PREFIX prefix ...]] [BCAST] [OPTIN] [OPTOUT] [NOLOOP]",
             "Enables or disables invalidation messages for client-side caching."),
    define_connection_command("caching", 3, caching).doc("<YES | NO>", "Sets whether the keys of the next command are tracked."),
    define_connection_command("getredir", 2, getredir).doc("", "Returns the ID of the connection that receives this one's invalidations."),
    define_connection_command("trackinginfo", 2, trackinginfo).doc("", "Describes this connection's tracking."),
])];

fn tracking(engine: &mut Engine, args: Args) -> Result {
    let mut options = TrackingOptions::default();
    let mut remaining_args = args.skip(3);
    let mut is_broadcast = false;
    let mut is_opt_in = false;
    let mut is_opt_out = false;
    let mut prefixes = Vec::new();
    while let Some(arg) = remaining_args.pop_front() {
        match &*to_keyword(arg) {
            b"redirect" if options.redirect.is_some() => {
                return Err(Error::new("ERR A client can only redirect to a single other client"));
            }
            b"redirect" => {
                let client_id = parse::parse_int(parse::take_option_value(&mut remaining_args)?)? as u64;
                engine
                    .sessions
                    .clients
                    .find_by_number(client_id)
                    .ok_or(Error::new("ERR The client ID you want redirect to does not exist"))?;
                options.redirect = Some(client_id);
            }
            b"prefix" => prefixes.push(parse::take_option_value(&mut remaining_args)?),
            b"bcast" => is_broadcast = true,
            b"optin" => is_opt_in = true,
            b"optout" => is_opt_out = true,
            b"noloop" => options.is_no_loop = true,
            _ => return Err(Error::SYNTAX),
        }
    }
    let client = &mut engine.sessions.clients[engine.cx.client_id()];
    if !parse_on_off(&args[2])? {
        engine.sessions.tracking.disable(client);
        return Ok(engine.cx.reply.write_ok());
    }
    let old_options = client.tracking.as_ref();
    let had_mode = |mode| old_options.is_some_and(|old_options| old_options.mode == mode);
    let reenable_hint =
        "before disabling tracking for this client, and then re-enabling it with a different mode.";
    options.mode = match (is_broadcast, is_opt_in, is_opt_out) {
        (false, ..) if !prefixes.is_empty() => Err(err!("PREFIX option requires BCAST mode to be enabled")),
        _ if old_options.is_some() && had_mode(TrackingMode::Broadcast) != is_broadcast => {
            Err(err!("You can't switch BCAST mode on/off {reenable_hint}"))
        }
        (true, false, false) => Ok(TrackingMode::Broadcast),
        (true, ..) => Err(err!("OPTIN and OPTOUT are not compatible with BCAST")),
        (_, true, true) => Err(err!("You can't use both OPTIN and OPTOUT")),
        _ if (is_opt_in && had_mode(TrackingMode::OptOut))
            || (is_opt_out && had_mode(TrackingMode::OptIn)) =>
        {
            Err(err!("You can't switch OPTIN/OPTOUT mode {reenable_hint}"))
        }
        (_, true, _) => Ok(TrackingMode::OptIn),
        (_, _, true) => Ok(TrackingMode::OptOut),
        _ => Ok(TrackingMode::Default),
    }?;
    check_prefix_overlaps(&prefixes, old_options)?;
    if is_broadcast && prefixes.is_empty() {
        prefixes.push(b"");
    }
    options.prefixes = prefixes.into_iter().map(<[u8]>::to_vec).collect();
    engine.sessions.tracking.enable(client, options);
    engine.cx.reply.write_ok();
    Ok(())
}

fn check_prefix_overlaps(prefixes: &[&[u8]], old_options: Option<&TrackingOptions>) -> Result {
    let existing = old_options
        .into_iter()
        .flat_map(|old_options| &old_options.prefixes)
        .map(|prefix| (prefix.as_slice(), None));
    let mut all_prefixes: Vec<_> =
        existing.chain(prefixes.iter().enumerate().map(|(index, prefix)| (*prefix, Some(index)))).collect();
    // In sorted order, a prefix directly precedes one that it overlaps.
    all_prefixes.sort_unstable();
    let overlap = all_prefixes
        .array_windows()
        .find(|[shorter, longer]| longer.0.starts_with(shorter.0) && shorter.1.or(longer.1).is_some());
    let Some(&[mut first, mut second]) = overlap else { return Ok(()) };
    if first.1.is_none() || (second.1.is_some() && second.1 < first.1) {
        std::mem::swap(&mut first, &mut second);
    }
    let prefix = truncate_for_error(first.0);
    let other = truncate_for_error(second.0);
    let prefix_origin = if second.1.is_none() { "an existing" } else { "another provided" };
    Err(err!(
        "Prefix '{prefix}' overlaps with {prefix_origin} prefix '{other}'. Prefixes for a single client must not overlap."
    ))
}

fn caching(engine: &mut Engine, args: Args) -> Result {
    let options = engine.client_mut().tracking.as_mut().ok_or(Error::new(
        "ERR CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or OPTOUT mode enabled",
    ))?;
    match (&*to_keyword(&args[2]), options.mode) {
        (b"yes", TrackingMode::OptIn) | (b"no", TrackingMode::OptOut) => options.caching_request_count = 2,
        (b"yes", _) => {
            return Err(err!("CLIENT CACHING YES is only valid when tracking is enabled in OPTIN mode."));
        }
        (b"no", _) => {
            return Err(err!("CLIENT CACHING NO is only valid when tracking is enabled in OPTOUT mode."));
        }
        _ => return Err(Error::SYNTAX),
    }
    engine.cx.reply.write_ok();
    Ok(())
}

fn getredir(engine: &mut Engine, _: Args) -> Result {
    engine.cx.reply.write_int(engine.client().get_tracking_redirect());
    Ok(())
}

fn trackinginfo(engine: &mut Engine, _: Args) -> Result {
    let client = &engine.sessions.clients[engine.cx.client_id()];
    let options = client.tracking.clone().unwrap_or_default();
    let flags = [
        ("on", client.tracking.is_some()),
        ("off", client.tracking.is_none()),
        ("bcast", options.mode == TrackingMode::Broadcast),
        ("optin", options.mode == TrackingMode::OptIn),
        ("caching-yes", options.mode == TrackingMode::OptIn && options.caching_request_count > 0),
        ("optout", options.mode == TrackingMode::OptOut),
        ("caching-no", options.mode == TrackingMode::OptOut && options.caching_request_count > 0),
        ("noloop", options.is_no_loop),
        ("broken_redirect", options.is_redirect_broken),
    ];
    let flags = flags.into_iter().filter_map(|(name, is_set)| is_set.then_some(name));
    engine.cx.reply.begin_map(3);
    engine.cx.reply.write_bulk("flags");
    engine.cx.reply.begin_set(flags.clone().count());
    flags.for_each(|flag| engine.cx.reply.write_bulk(flag));
    engine.cx.reply.write_bulk("redirect");
    engine.cx.reply.write_int(client.get_tracking_redirect());
    engine.cx.reply.write_bulk("prefixes");
    engine.cx.reply.write_bulk_array(&options.prefixes);
    Ok(())
}
