//! Damages the snapshots in `samples/`, which have hash templates, compressed bitmaps and compression.

use std::io::{self, BufReader, Read};

use rand::{RngExt, SeedableRng};

use super::*;
use crate::Prng;

const TEMPLATES_AND_BITMAPS: &[u8] = include_bytes!("samples/redis-templates-bitmaps.bin");
const LZ4: &[u8] = include_bytes!("samples/valkey-lz4.bin");
const ZSTD: &[u8] = include_bytes!("samples/valkey-zstd.bin");
const SAMPLE_KEY_COUNT: usize = 11;
const MAX_EXPANDED_BYTES: usize = 1 << 20;

/// Returns the payload of each key's value.
fn read_values(mut file: &[u8], max_expanded_bytes: usize) -> Result<Vec<Vec<u8>>, RdbError> {
    let mut reader =
        Reader::new(&mut file, ValueOptions::default())?.with_max_expanded_bytes(max_expanded_bytes);
    let mut payloads = Vec::new();
    loop {
        match reader.next_record()? {
            Record::Key(entry, _) => payloads.push(payload::dump(&entry, false)),
            Record::End => return Ok(payloads),
            _ => {}
        }
    }
}

/// Changes up to three bytes of `file`, between its first `header_len` and its last `trailer_len` bytes.
fn damage_randomly(rng: &mut Prng, file: &[u8], header_len: usize, trailer_len: usize) -> Vec<u8> {
    let mut damaged = file.to_vec();
    for _ in 0..rng.random_range(1..4) {
        let offset = rng.random_range(header_len..damaged.len() - trailer_len);
        match rng.random_range(0..5) {
            0 => damaged[offset] = [0, 0x7f, 0x80, 0x81, 0xf2, 0xff][rng.random_range(0..6)],
            1 => damaged[offset] = rng.random_range(29..34),
            2 => damaged[offset] ^= 1 << rng.random_range(0..8),
            3 => damaged.insert(offset, rng.random()),
            _ => _ = damaged.remove(offset),
        }
    }
    damaged
}

#[test]
fn sample_loads_in_any_chunks_and_trailing_bytes_stay_unread() {
    for sample in [TEMPLATES_AND_BITMAPS, LZ4, ZSTD] {
        let file = [sample, b"PING"].concat();
        for capacity in [1, 13, 1 << 20] {
            let mut source = BufReader::with_capacity(capacity, &file[..]);
            let loaded = load(&mut source, LoadOptions::default()).unwrap();
            assert_eq!(loaded.keyspace.key_count(), SAMPLE_KEY_COUNT);
            assert_eq!(io::read_to_string(source).unwrap(), "PING");
        }
    }
}

#[test]
fn truncation_and_read_errors_are_not_reported_as_corruption() {
    struct FailingSource;
    impl Read for FailingSource {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::ErrorKind::TimedOut.into())
        }
    }
    for sample in [TEMPLATES_AND_BITMAPS, LZ4, ZSTD] {
        for len in (0..sample.len()).step_by(29).chain(sample.len() - 9..sample.len()) {
            let error = load(&sample[..len], LoadOptions::default()).unwrap_err();
            assert!(matches!(error.kind, RdbErrorKind::Truncated), "{len} bytes: {error}");
            let source = BufReader::new(sample[..len].chain(FailingSource));
            let error = load(source, LoadOptions::default()).unwrap_err();
            assert!(matches!(error.kind, RdbErrorKind::Io(_)), "{len} bytes: {error}");
        }
    }
}

#[test]
fn damaged_frame_is_rejected_or_has_the_same_values() {
    let mut rng = Prng::seed_from_u64(5);
    for sample in [LZ4, ZSTD] {
        let expected = read_values(sample, 0).unwrap();
        for _ in 0..400 {
            match read_values(&damage_randomly(&mut rng, sample, 0, 0), MAX_EXPANDED_BYTES) {
                Ok(values) => assert!(values == expected),
                Err(error) => assert!(!matches!(error.kind, RdbErrorKind::Io(_)), "{error}"),
            }
        }
    }
}

#[test]
fn damaged_template_or_bitmap_is_rejected_or_gives_a_valid_value() {
    let mut rng = Prng::seed_from_u64(6);
    // Without a checksum, only the decoders can detect the damage.
    let sample = [&TEMPLATES_AND_BITMAPS[..TEMPLATES_AND_BITMAPS.len() - 8], &[0; 8]].concat();
    let mut accepted_count = 0;
    for _ in 0..1500 {
        let Ok(values) = read_values(&damage_randomly(&mut rng, &sample, 9, 8), MAX_EXPANDED_BYTES) else {
            continue;
        };
        accepted_count += 1;
        for value in values {
            let payload = payload::Payload::verify(&value).unwrap();
            assert!(payload.decode_value(b"", ValueOptions::default(), usize::MAX).unwrap().is_some());
        }
    }
    assert!((30..750).contains(&accepted_count), "{accepted_count} of 1500 damaged files loaded");
}

/// LZF hides most bytes of the sample's bitmaps from the test above.
#[test]
fn damaged_roaring_data_is_rejected_or_keeps_the_declared_length() {
    let mut rng = Prng::seed_from_u64(7);
    // One bucket with a run container, which has the bits 3 to 22, and an array with the bits 65537 and 65543.
    let roaring =
        b"\x01\0\0\0\0\0\0\0\0\0\0\0\x3b\x30\x01\0\x01\0\0\x13\0\x01\0\x01\0\x01\0\x03\0\x13\0\x01\0\x07\0";
    let decode = |roaring: &[u8]| {
        let value = [b"\x60\x02", &[roaring.len() as u8][..], roaring].concat();
        bitmap::read(&mut input::Input::new(&mut &value[..], usize::MAX), &mut Vec::new())
    };
    let expected = [&[0x1f, 0xff, 0xfe][..], &[0; 8189], &[0x41, 0]].concat();
    assert!(decode(roaring).unwrap() == expected);
    for _ in 0..20_000 {
        match decode(&damage_randomly(&mut rng, roaring, 0, 0)) {
            Ok(string) => assert_eq!(string.len(), expected.len()),
            Err(error) => assert!(matches!(error, RdbErrorKind::Corrupt(_)), "{error}"),
        }
    }
}

#[test]
fn expansion_beyond_the_limit_is_refused() {
    let build_file = |records: &[u8]| [b"REDIS0017", records, b"\xff", &[0; 8]].concat();
    // An empty bitmap of 1000 bytes, and a hash whose template has a name of 50 bytes.
    let bitmap = &b"\x21\x01k\x43\xe8\x08\0\0\0\0\0\0\0\0"[..];
    let template = [&b"\xf2\x07\x01\x32"[..], &[b'n'; 50]].concat();
    let hash = b"\x20\x01k\x07\x01v";
    for file in [build_file(&bitmap.repeat(5)), build_file(&[template, hash.repeat(98)].concat())] {
        assert!(read_values(&file, 5000).is_ok());
        let error = read_values(&file, 4990).unwrap_err();
        assert!(matches!(error.kind, RdbErrorKind::ExpansionTooLarge { max_bytes: 4990 }), "{error}");
    }
}
