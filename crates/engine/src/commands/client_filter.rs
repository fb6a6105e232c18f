//! The filters of CLIENT LIST and CLIENT KILL.

use std::collections::BTreeSet;

use kvd_resp::{Args, parse_i64};

use crate::parse::{take_option_value, to_keyword, truncate_for_error};
use crate::{Client, ClientKind, Engine, Error, Result, err};

/// The flag letters of kvd, Redis and Valkey. A letter that kvd never sets matches no client.
const FLAG_LETTERS: &[u8] = b"ABEGHIMNOPRSTUbcdehirtux";

type Predicate<'a> = Box<dyn Fn(&Client) -> bool + 'a>;

/// The conditions that a client must all satisfy.
#[derive(Default)]
pub struct ClientFilter<'a> {
    /// The union of all ID filters.
    client_numbers: Option<BTreeSet<u64>>,
    predicates: Vec<Predicate<'a>>,
}

impl<'a> ClientFilter<'a> {
    /// Parses `options`. `skips_caller` is the default of SKIPME.
    pub fn parse(engine: &Engine, mut options: Args<'a>, mut skips_caller: bool) -> Result<Self> {
        let mut filter = Self::default();
        while let Some(option) = options.pop_front() {
            match &*to_keyword(option) {
                b"id" => {
                    filter.client_numbers.get_or_insert_default().extend(take_client_numbers(&mut options)?)
                }
                b"not-id" => {
                    let numbers = take_client_numbers(&mut options)?;
                    filter.predicates.push(Box::new(move |client| !numbers.contains(&client.number)));
                }
                b"skipme" => {
                    skips_caller = match &*to_keyword(take_option_value(&mut options)?) {
                        b"yes" => true,
                        b"no" => false,
                        _ => return Err(Error::SYNTAX),
                    }
                }
                option => {
                    let predicate = parse_predicate(engine, option, take_option_value(&mut options)?)?;
                    let is_negated = option.starts_with(b"not-");
                    filter.predicates.push(Box::new(move |client| predicate(client) != is_negated));
                }
            }
        }
        if skips_caller {
            let caller_number = engine.client().number;
            filter.predicates.push(Box::new(move |client| client.number != caller_number));
        }
        Ok(filter)
    }

    pub fn matches(&self, client: &Client) -> bool {
        self.client_numbers.as_ref().is_none_or(|numbers| numbers.contains(&client.number))
            && self.predicates.iter().all(|predicate| predicate(client))
    }
}

/// Removes one or more client IDs from `options`. An empty NOT-ID list would select every client.
fn take_client_numbers(options: &mut Args) -> Result<BTreeSet<u64>> {
    let mut numbers = BTreeSet::new();
    while numbers.is_empty() || options.get(0).and_then(parse_i64).is_some() {
        let number = parse_i64(take_option_value(options)?).filter(|&number| number > 0);
        numbers.insert(number.ok_or(Error::new("ERR client-id should be greater than 0"))? as u64);
    }
    Ok(numbers)
}

/// `option` is in lower case. The caller applies its `not-` prefix.
fn parse_predicate<'a>(engine: &Engine, option: &[u8], value: &'a [u8]) -> Result<Predicate<'a>> {
    let now = engine.cx.db.now;
    let is_negated = option.starts_with(b"not-");
    let match_text = |get_text: fn(&Client) -> &str| -> Predicate<'a> {
        Box::new(move |client| !value.is_empty() && get_text(client).as_bytes() == value)
    };
    let match_age = |name: &str, get_time: fn(&Client) -> u64| -> Result<Predicate<'a>> {
        let seconds = parse_i64(value).ok_or_else(|| err!("{name} is not an integer or out of range"))?;
        if seconds <= 0 {
            return Err(err!("{name} should be greater than 0"));
        }
        Ok(Box::new(move |client| now.saturating_sub(get_time(client)) / 1000 >= seconds as u64))
    };
    let check_letters = |description: &str, known_letters: &[u8]| {
        if value.iter().all(|letter| known_letters.contains(letter)) {
            return Ok(());
        }
        let filter_name =
            if is_negated { truncate_for_error(option).to_uppercase() } else { "provided".into() };
        Err(err!("Unknown {description} found in the {filter_name} filter: {}", truncate_for_error(value)))
    };
    Ok(match option.strip_prefix(b"not-").unwrap_or(option) {
        b"maxage" if !is_negated => match_age("maxage", |client| client.connected_at)?,
        b"idle" if !is_negated => match_age("idle", |client| client.last_active_at)?,
        b"addr" => match_text(|client| &client.peer.address),
        b"laddr" => match_text(|client| &client.peer.local_address),
        b"ip" => match_text(|client| client.peer.get_ip().unwrap_or_default()),
        b"name" => match_text(|client| &client.name),
        b"lib-name" => match_text(|client| &client.library_name),
        b"lib-ver" => match_text(|client| &client.library_version),
        b"type" => Box::new(parse_type(value)?),
        b"user" if engine.acl.users.get(value).is_some() => {
            Box::new(move |client| client.user.as_ref().is_some_and(|user| user.name == value))
        }
        b"user" => return Err(err!("No such user '{}'", truncate_for_error(value))),
        b"db" => {
            let db = parse_database(
                &truncate_for_error(option).to_uppercase(),
                value,
                engine.cx.settings.get_database_count(),
            )?;
            Box::new(move |client| client.db == db)
        }
        b"flags" => {
            check_letters("flags", FLAG_LETTERS)?;
            let letters = BTreeSet::from_iter(value.iter().copied().map(char::from));
            Box::new(move |client| {
                let flags = client.format_flags();
                letters.iter().all(|&letter| flags.contains(letter))
            })
        }
        b"capa" => {
            check_letters("capa", b"r")?;
            Box::new(move |client| value.is_empty() || client.supports_redirect)
        }
        _ => return Err(Error::SYNTAX),
    })
}

fn parse_type(arg: &[u8]) -> Result<fn(&Client) -> bool> {
    Ok(match &*to_keyword(arg) {
        b"normal" => |client| client.kind == ClientKind::Normal && !client.is_subscribed(),
        b"pubsub" => |client| client.kind == ClientKind::Normal && client.is_subscribed(),
        b"replica" | b"slave" => |client| client.kind == ClientKind::Replica,
        b"master" | b"primary" => |client| client.kind == ClientKind::Master,
        _ => return Err(err!("Unknown client type '{}'", truncate_for_error(arg))),
    })
}

fn parse_database(option: &str, value: &[u8], database_count: usize) -> Result<usize> {
    let index = parse_i64(value).and_then(|index| i32::try_from(index).ok());
    let index = index.ok_or_else(|| err!("{option} is not an integer or out of range"))?;
    usize::try_from(index)
        .ok()
        .filter(|&index| index < database_count)
        .ok_or_else(|| err!("{option} number should be between 0 and {}", database_count - 1))
}
