//! Encodes RDB data independently of the code under test.

/// Encodes a string shorter than 64 bytes.
pub fn encode_string(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let bytes = bytes.as_ref();
    assert!(bytes.len() < 64);
    [&[bytes.len() as u8], bytes].concat()
}

/// Each of `elements` is already encoded.
pub fn encode_listpack(elements: &[&[u8]]) -> Vec<u8> {
    let body: Vec<u8> =
        elements.iter().flat_map(|element| [element, &[element.len() as u8][..]].concat()).collect();
    encode_string([&[body.len() as u8 + 7, 0, 0, 0, elements.len() as u8, 0], &body[..], &[0xff]].concat())
}

/// Each of `elements` is already encoded.
pub fn encode_ziplist(elements: &[&[u8]]) -> Vec<u8> {
    let mut body = Vec::new();
    let mut previous_len = 0;
    for element in elements {
        body.push(previous_len);
        body.extend(*element);
        previous_len = element.len() as u8 + 1;
    }
    let end_offset = 10 + body.len() as u8;
    encode_string(
        [
            &[end_offset + 1, 0, 0, 0, end_offset - previous_len, 0, 0, 0, elements.len() as u8, 0],
            &body[..],
            &[0xff],
        ]
        .concat(),
    )
}

/// Concatenates `type_code` and the encoded `parts`.
pub fn encode_value(type_code: u8, parts: &[&[u8]]) -> Vec<u8> {
    [&[type_code], &parts.concat()[..]].concat()
}

/// Inserts `key` into the output of [`encode_value`].
pub fn encode_record(key: &str, value: &[u8]) -> Vec<u8> {
    [&value[..1], &encode_string(key), &value[1..]].concat()
}

fn append_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    let shift_bit = |crc: u64, _| crc >> 1 ^ if crc & 1 == 1 { 0x95ac_9329_ac4b_c9b5 } else { 0 };
    let crc = bytes.iter().fold(0, |crc, &byte| (0..8).fold(crc ^ u64::from(byte), shift_bit));
    bytes.extend(crc.to_le_bytes());
    bytes
}

pub fn encode_file(version: u16, records: &[&[u8]]) -> Vec<u8> {
    let magic = if version < 80 { format!("REDIS{version:04}") } else { format!("VALKEY{version:03}") };
    let bytes = [magic.as_bytes(), &records.concat(), &[0xff]].concat();
    if version < 5 { bytes } else { append_checksum(bytes) }
}

pub fn encode_payload(version: u16, value: &[u8]) -> Vec<u8> {
    append_checksum([value, &version.to_le_bytes()].concat())
}

/// Quotes `bytes` as an argument in a transcript.
pub fn quote_bytes(bytes: &[u8]) -> String {
    format!("\"{}\"", bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>())
}

/// 2100-01-01 00:00 UTC, in Unix milliseconds.
pub const FAR_FUTURE_MS: u64 = 4_102_444_800_000;

/// Values that no server accepts, each with the error that kvd reports.
pub fn build_corrupt_values() -> Vec<(Vec<u8>, &'static str)> {
    const MAX_LENGTH_PREFIX: &[u8] = b"\x81\x7f\xff\xff\xff\xff\xff\xff\xff";
    let nan_bytes = f64::NAN.to_le_bytes();
    let one_bytes = 1f64.to_le_bytes();
    vec![
        (encode_value(0, &[b"\x80\x10\0\0\0abc"]), "unexpected end of data"),
        (encode_value(0, &[MAX_LENGTH_PREFIX]), "exceeds the limit"),
        (
            encode_value(0, &[b"\xc3\x05\x80\x10\0\0\0\0a\xe0\xff\0"]),
            "does not expand to its declared length",
        ),
        (encode_value(0, &[b"\xc3\x02\x03\x20\x05"]), "does not expand to its declared length"),
        (encode_value(0, &[b"\xc4"]), "a length has an unknown encoding"),
        (encode_value(1, &[MAX_LENGTH_PREFIX, b"\x80\x10\0\0\0"]), "unexpected end of data"),
        (encode_value(2, &[MAX_LENGTH_PREFIX, b"\x01a"]), "unexpected end of data"),
        (encode_value(4, &[MAX_LENGTH_PREFIX, b"\x01a\x01b"]), "unexpected end of data"),
        (encode_value(5, &[MAX_LENGTH_PREFIX, b"\x80\x10\0\0\0"]), "unexpected end of data"),
        (encode_value(2, &[b"\x02\x011\xc0\x01"]), "a set has a duplicate member"),
        (encode_value(20, &[&encode_listpack(&[b"\x81a", b"\x81a"])]), "a set has a duplicate member"),
        (encode_value(11, &[&encode_string(b"\x02\0\0\0\x02\0\0\0\x02\0\x01\0")]), "an intset is malformed"),
        (encode_value(11, &[&encode_string(b"\x02\0\0\0\x03\0\0\0\x01\0\x02\0")]), "an intset is malformed"),
        (encode_value(4, &[b"\x02\x01a\x01b\x01a\x01c"]), "a hash has a duplicate field"),
        (
            encode_value(16, &[&encode_listpack(&[b"\x81a", b"\x01", b"\x81a", b"\x02"])]),
            "a hash has a duplicate field",
        ),
        (encode_value(16, &[&encode_listpack(&[b"\x81a"])]), "a hash's last field has no value"),
        (encode_value(16, &[&encode_listpack(&[b"\x81a", b"\x89b"])]), "a listpack is malformed"),
        (encode_value(9, &[&encode_string(b"\x01\x01a\x09\0b\xff")]), "a zipmap is malformed"),
        (encode_value(24, &[&[0xff; 8], b"\x01\x01\x01a\x01b"]), "expiry is out of range"),
        (encode_value(5, &[b"\x01\x01a", &nan_bytes]), "score is not a number"),
        (encode_value(3, &[b"\x01\x01a\xfd"]), "score is not a number"),
        (encode_value(17, &[&encode_listpack(&[b"\x81a", b"\x83nan"])]), "score is not a number"),
        (
            encode_value(5, &[b"\x02\x01a", &one_bytes, b"\x01a", &one_bytes]),
            "a sorted set has a duplicate member",
        ),
        (
            encode_value(12, &[&encode_ziplist(&[b"\x01a", b"\xf2", b"\x01a", b"\xf3"])]),
            "a sorted set has a duplicate member",
        ),
        (encode_value(10, &[&encode_ziplist(&[b"\x09a"])]), "a ziplist is malformed"),
        (encode_value(18, &[b"\x01\x03\x01a"]), "a list node has an unknown container type"),
        (encode_value(99, &[b"\x01a"]), "the unknown type 99 is not supported"),
    ]
}

pub fn build_empty_values() -> Vec<Vec<u8>> {
    let length_prefixed_values = [1, 2, 3, 4, 5, 14, 18].map(|type_code| encode_value(type_code, &[b"\0"]));
    let listpack_values = [16, 17].map(|type_code| encode_value(type_code, &[&encode_listpack(&[])]));
    [
        &length_prefixed_values[..],
        &listpack_values,
        &[encode_value(10, &[&encode_ziplist(&[])]), encode_value(18, &[b"\x01\x02", &encode_listpack(&[])])],
    ]
    .concat()
}
