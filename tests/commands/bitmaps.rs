//! Bit operations and LCS.

use crate::common::*;

#[test]
fn bits_are_set_counted_and_found() {
    start_kvd(&[]).connect().assert_transcript(
        r"SETBIT b 7 1 => 0
          SETBIT b 7 1 => 1
          SETBIT b 17 0 => 0
          GET b => '\x01\x00\x00'
          GETBIT b 7 => 1
          GETBIT b 4294967295 => 0
          SETBIT b 4294967296 1 => -ERR bit offset is not an integer or out of range
          SETBIT b 1 2 => -ERR bit is not an integer or out of range
          SETBIT b 1000000 1 => 0
          BITCOUNT b => 2
          BITCOUNT b 8 -1 BIT => 1
          BITCOUNT b -1 -2 => 0
          BITCOUNT b 0 -9223372036854775808 => 1
          BITCOUNT b 0 0 BIT BIT => -ERR syntax error
          BITPOS b 1 1 => 1000000
          BITPOS b 0 7 9 BIT => 8
          BITPOS missing 0 => 0
          BITPOS missing 1 => -1
          BITFIELD ones SET i16 0 -1 => [0]
          BITPOS ones 0 => 16
          BITPOS ones 0 0 -1 => -1",
    );
}

#[test]
fn strings_are_combined_as_if_padded_with_zeros() {
    start_kvd(&[]).connect().assert_transcript(
        r"MSET a abc b ! => OK
          BITOP AND out a b => 3
          GET out => '!\x00\x00'
          BITOP XOR a a b missing => 3
          GET a => '@bc'
          BITOP NOT out b => 1
          GET out => '\xde'
          BITOP NOT out a b => -ERR BITOP NOT must be called with a single source key.
          HSET h a 1 => 1
          BITOP OR out a h => -WRONGTYPE ...
          GET out => '\xde'
          BITOP OR out missing => 0
          EXISTS out => 0",
    );
}

#[test]
fn bitfield_overflow_wraps_saturates_or_fails() {
    start_kvd(&[]).connect().assert_transcript(
        "BITFIELD b SET u8 #1 255 INCRBY u8 8 2 GET i4 12 => [0, 1, 1]
         BITFIELD b OVERFLOW SAT INCRBY u8 8 -9 INCRBY i5 3 100 => [0, 15]
         BITFIELD b OVERFLOW FAIL INCRBY i5 3 1 GET i5 3 => [nil, 15]
         BITFIELD b SET i64 5 -9223372036854775808 INCRBY i64 5 -1 => [..., 9223372036854775807]
         BITFIELD c OVERFLOW SAT SET i8 0 -9223372036854775808 GET i8 0 => [0, -128]
         BITFIELD d SET u8 0 1 GET u64 0 => -ERR Invalid bitfield type...
         BITFIELD d SET u8 #4611686018427387904 1 => -ERR bit offset is not an integer or out of range
         BITFIELD_RO d SET u8 0 1 => -ERR BITFIELD_RO only supports the GET subcommand
         BITFIELD d GET u8 0 => [0]
         EXISTS d => 0",
    );
}

#[test]
fn common_subsequences_are_found_within_a_limit() {
    start_kvd(&[]).connect().assert_transcript(
        "MSET a ohmytext b mynewtext => OK
         LCS a b => 'mytext'
         LCS a b LEN => 6
         LCS a missing => ''
         LCS a b IDX => ['matches', [[[4, 7], [5, 8]], [[2, 3], [0, 1]]], 'len', 6]
         LCS a b IDX MINMATCHLEN 4 WITHMATCHLEN => ['matches', [[[4, 7], [5, 8], 4]], 'len', 6]
         LCS a b IDX LEN => -ERR If you want both ...
         SETRANGE long 20000 x => 20001
         LCS long long => -ERR Insufficient memory...",
    );
}

#[test]
fn bitrangeintarray_pages_through_positions() {
    start_kvd(&[]).connect().assert_transcript(
        "
        BITFIELD b SET u8 0 161 SET u8 8 1 SET u1 70 1 SET u1 700 1 => [0, 0, 0, 0]
        BITRANGEINTARRAY b 0 -1 => [0, 2, 7, 15, 70, 700]
        BITRANGEINTARRAY b 0 -1 LIMIT 2 => [0, 2, 7]
        BITRANGEINTARRAY b 1 -1 BIT LIMIT 2 => [2, 7]
        BITRANGEINTARRAY b 62 70 BIT ZEROS => [62, 63, 64, 65, 66, 67, 68, 69]
        BITRANGEINTARRAY b -1 -1 ZEROS => [696, 697, 698, 699, 701, 702, 703]
        BITRANGEINTARRAY b 0 -1 LIMIT 0 => []
        BITRANGEINTARRAY b 0 -1 LIMIT -1 => -ERR LIMIT can't be negative
        BITRANGEINTARRAY missing 0 -1 ZEROS => []
        BITCOUNT b 1 => 3
        ",
    );
}

#[test]
fn commands_for_compressed_bitmaps_work_on_strings() {
    start_kvd(&[]).connect().assert_transcript(
        "
        BITCONVERT b => OK
        GET b => ''
        SETBIT b 1 1 => 0
        BITCONVERT b => OK
        BITROAROP OR result b missing => 1
        GET result => '@'
        RPUSH list a => 1
        BITCONVERT list => -WRONGTYPE ...
        ",
    );
}
