//! The options with which BF.RESERVE and BF.INSERT create a filter.
//!
//! The limits apply to clients. A master has applied its own, and valkey-bloom's are wider.

use kvd_config::Settings;
use kvd_resp::{Args, OwnedArgs, parse_f64, parse_i64};
use kvd_storage::types::bloom::{self, Layer, Scheme, ValkeyParameters};

use crate::parse::to_keyword;
use crate::{Context, Error, Result, err};

const MAX_CAPACITY: u64 = 1 << 30;
const MAX_EXPANSION: u64 = 32_768;

/// A higher rate is lowered to this one, as in Redis.
const MAX_ERROR_RATE: f64 = 0.25;

/// At this rate an item sets 100 bits, and a collision of its hashes is already far more likely than the rate.
const MIN_ERROR_RATE: f64 = 1e-30;

#[derive(Clone, Copy)]
pub(super) struct CreationOptions {
    capacity: u64,
    error_rate: f64,
    expansion: u32,
    is_scaling: bool,
    /// It selects valkey-bloom's scheme.
    seed: Option<[u8; 32]>,
    tightening_ratio: f64,
}

fn is_fraction(number: &f64) -> bool {
    *number > 0.0 && *number < 1.0
}

/// Returns `number` if it is between `min` and `max`, or at least `min` in a master's command.
fn check_range(cx: &Context, number: i64, min: u64, max: u64) -> Option<u64> {
    u64::try_from(number).ok().filter(|&number| number >= min && (number <= max || cx.is_from_stream()))
}

fn check_expansion(cx: &Context, expansion: i64) -> Option<u32> {
    check_range(cx, expansion, 0, MAX_EXPANSION)?.try_into().ok()
}

/// RedisBloom up to 8.12 recognises an option of BF.INSERT by its first letters, and replicates it as written.
fn expand_abbreviation(keyword: &[u8]) -> &[u8] {
    match keyword {
        [b'i', ..] => b"items",
        [b'e', b'r', ..] => b"error",
        [b'e', ..] => b"expansion",
        [b'c', ..] => b"capacity",
        [b'n', _, b'c', ..] => b"nocreate",
        [b'n', ..] => b"nonscaling",
        _ => keyword,
    }
}

impl CreationOptions {
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            capacity: settings.bf_initial_size,
            error_rate: settings.bf_error_rate,
            expansion: settings.bf_expansion_factor,
            is_scaling: true,
            seed: None,
            tightening_ratio: 0.5,
        }
    }

    /// As in Redis, it ignores unknown options.
    pub fn parse_reserve(cx: &Context, args: Args) -> Result<Self> {
        if args.len() > 7 {
            return Err(Error::wrong_arity("bf.reserve"));
        }
        let error_rate = Some(parse_f64(&args[2]).ok_or(Error::new("ERR bad error rate"))?)
            .filter(is_fraction)
            .ok_or(Error::new("ERR error rate must be in the range (0.000000, 1.000000)"))?;
        let capacity = parse_i64(&args[3]).ok_or(Error::new("ERR bad capacity"))?;
        let capacity = check_range(cx, capacity, 1, MAX_CAPACITY)
            .ok_or_else(|| err!("capacity must be in the range [1, {MAX_CAPACITY}]"))?;
        let options = args.skip(4);
        let find_option = |name: &[u8]| options.iter().position(|option| option.eq_ignore_ascii_case(name));
        let is_scaling = find_option(b"nonscaling").is_none();
        let mut result = Self { capacity, error_rate, is_scaling, ..Self::from_settings(&cx.settings) };
        if let Some(index) = find_option(b"expansion") {
            let expansion = options.get(index + 1).ok_or(Error::new("ERR no expansion"))?;
            let expansion = parse_i64(expansion).ok_or(Error::new("ERR bad expansion"))?;
            if expansion != 0 && !is_scaling {
                return Err(Error::new("Nonscaling filters cannot expand"));
            }
            result.expansion = check_expansion(cx, expansion)
                .ok_or_else(|| err!("expansion must be in the range [0, {MAX_EXPANSION}]"))?;
        }
        Ok(result)
    }

    /// Returns the options unless there is NOCREATE, and the items.
    pub fn parse_insert<'a>(cx: &Context, args: Args<'a>) -> Result<(Option<Self>, Args<'a>)> {
        let build_arity_error = || Error::wrong_arity("bf.insert");
        let mut options = Self::from_settings(&cx.settings);
        let mut may_create = true;
        let mut remaining = args.skip(2);
        while let Some(option) = remaining.pop_front() {
            let keyword = to_keyword(option);
            let mut take_value = || remaining.pop_front().ok_or_else(build_arity_error);
            match if cx.is_from_stream() { expand_abbreviation(&keyword) } else { &keyword } {
                b"items" => break,
                b"nocreate" => may_create = false,
                b"nonscaling" => options.is_scaling = false,
                b"error" => {
                    let error_rate = parse_f64(take_value()?).filter(is_fraction);
                    options.error_rate = error_rate.ok_or(Error::new("Bad error rate"))?;
                }
                b"capacity" => {
                    let capacity =
                        parse_i64(take_value()?).and_then(|number| check_range(cx, number, 1, MAX_CAPACITY));
                    options.capacity = capacity.ok_or(Error::new("Bad capacity"))?;
                }
                b"expansion" => {
                    let expansion = parse_i64(take_value()?).and_then(|number| check_expansion(cx, number));
                    options.expansion = expansion.ok_or(Error::new("Bad expansion"))?;
                }
                b"seed" => {
                    let seed = take_value()?.try_into();
                    options.seed = Some(seed.or(Err(Error::new("ERR invalid seed: it must have 32 bytes")))?);
                }
                b"tightening" => {
                    let ratio = parse_f64(take_value()?).filter(is_fraction);
                    options.tightening_ratio = ratio.ok_or(Error::new("ERR bad tightening ratio"))?;
                }
                // Valkey has checked it against its own memory limit.
                b"validatescaleto" if cx.is_from_stream() => _ = take_value()?,
                _ => return Err(Error::new("Unknown argument received")),
            }
        }
        // Valkey replicates BF.RESERVE as a BF.INSERT with a seed and without items.
        if remaining.is_empty() && options.seed.is_none() {
            return Err(build_arity_error());
        }
        Ok((may_create.then_some(options), remaining))
    }

    fn get_valkey_expansion(&self) -> u32 {
        if self.is_scaling { self.expansion } else { 0 }
    }

    /// A filter that another server has created gets the size that it has there.
    pub fn build_first_layer(&self, is_from_stream: bool) -> Result<(Scheme, Layer)> {
        let Self { capacity, error_rate, tightening_ratio, .. } = *self;
        if error_rate < MIN_ERROR_RATE && !is_from_stream {
            return Err(err!("error rate {error_rate:e} is below the minimum of {MIN_ERROR_RATE:e}"));
        }
        let scheme = self.seed.map_or(Scheme::new(self.expansion, self.is_scaling), |seed| {
            Scheme::for_valkey(
                self.get_valkey_expansion(),
                ValkeyParameters { error_rate, tightening_ratio, seed },
            )
        });
        let error_rate = error_rate.min(MAX_ERROR_RATE);
        if is_from_stream || self.seed.is_some() {
            Ok((scheme, scheme.build_peer_layer(capacity, error_rate)))
        } else {
            Ok((scheme, bloom::build_first_layer(&scheme, capacity, error_rate)))
        }
    }

    /// Returns the request with which valkey-bloom replicates the creation of this filter.
    pub fn build_valkey_request(&self, key: &[u8], parameters: &ValkeyParameters) -> OwnedArgs {
        let scaling = match self.get_valkey_expansion() {
            0 => "NONSCALING".into(),
            expansion => format!("EXPANSION {expansion}"),
        };
        let ValkeyParameters { error_rate, tightening_ratio, seed } = parameters;
        let options = format!(
            "CAPACITY {} ERROR {error_rate:e} TIGHTENING {tightening_ratio:e} {scaling} SEED",
            self.capacity
        );
        [b"BF.INSERT", key]
            .into_iter()
            .chain(options.split(' ').map(str::as_bytes))
            .chain([&seed[..]])
            .collect()
    }
}
