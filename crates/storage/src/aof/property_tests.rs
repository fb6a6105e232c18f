//! Property tests of the reader and the manifest parser on arbitrary input.

use std::io::Cursor;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

/// Complete units, partial units, and invalid lengths.
const FRAGMENTS: [&[u8]; 10] = [
    b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$5\r\n#KVD1\r\n",
    b"*1\r\n$4\r\nPING\r\n",
    b"*2\r\n$6\r\nSELECT\r\n$1\r\n0\r\n",
    b"*1\r\n$5\r\nMULTI\r\n*1\r\n$4\r\nPING\r\n*1\r\n$4\r\nEXEC\r\n",
    b"#TS:1\r\n",
    b"*1\r\n$5\r\nMULTI\r\n",
    b"*4294967295\r\n$1\r\na\r\n",
    b"*1\r\n$4294967295\r\n",
    b"*1\r\n$99999999999999999999\r\n",
    b"\r",
];

/// Computes valid checksums for the annotation lines, which random bytes would never have.
fn build_file(steps: &[(u8, u8, Vec<usize>)]) -> Vec<u8> {
    let mut file = Vec::new();
    for &(step, number, ref fragment_indexes) in steps {
        // Prefer valid fragments, so that the reader gets past the start of the file.
        let fragment_count = if number % 4 == 0 { FRAGMENTS.len() } else { 4 };
        let body = Vec::from_iter(
            fragment_indexes.iter().flat_map(|index| FRAGMENTS[index % fragment_count]).copied(),
        );
        let arbitrary_value = [u64::MAX, 1 << 40, number.into(), 0][usize::from(number) / 64];
        let mut write_annotation = |annotation| {
            AnnotationLine {
                annotation,
                unsynced_bytes: arbitrary_value,
                stamp: Some(Stamp::at(arbitrary_value)),
            }
            .write(file.len() as u64, &mut file)
        };
        match step {
            0..6 => write_annotation(Annotation::Span(Span::from_bytes(
                &body,
                [SpanKind::Local, SpanKind::Unapplied, SpanKind::Stream][step.min(2) as usize],
            ))),
            6 => write_annotation(Annotation::Span(Span {
                len: arbitrary_value,
                ..Span::from_bytes(&body, SpanKind::Stream)
            })),
            7 => write_annotation(Annotation::Position(StreamPosition {
                replication_id: "a".repeat(40),
                offset: arbitrary_value,
                ..StreamPosition::default()
            })),
            8 => write_annotation(if number < 128 { Annotation::Closed } else { Annotation::Discontinuity }),
            9 => file.truncate(file.len().saturating_sub(number.into())),
            10 => file.resize(file.len() + 4 * usize::from(number), 0),
            11 => file.iter_mut().rev().skip(number.into()).take(1).for_each(|byte| *byte ^= number),
            _ => {}
        }
        if !(7..12).contains(&step) {
            file.extend(body);
        }
    }
    file
}

fn read_commands(bytes: &[u8]) -> (Vec<u8>, Result<EndState, ReadError>) {
    let mut reader = Reader::new(Cursor::new(bytes), 0).unwrap();
    let mut commands = Vec::new();
    loop {
        match reader.next_batch() {
            Ok(Some(batch)) => commands.extend(batch.bytes),
            Ok(None) => return (commands, Ok(reader.into_end_state())),
            Err(error) => return (commands, Err(error)),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..crate::build_proptest_config() })]

    #[test]
    fn repair_leaves_a_valid_file_with_the_parsed_commands(
        steps in vec((0..14u8, any::<u8>(), vec(0..20usize, 0..4)), 0..8),
    ) {
        let mut bytes = build_file(&steps);
        let (commands, end_state) = read_commands(&bytes);
        match end_state {
            Ok(EndState { torn_tail: Some(torn_tail), .. }) => {
                bytes.truncate(torn_tail.offset as usize);
                torn_tail.replacement_line.iter().for_each(|(offset, line)| bytes[*offset as usize..][..line.len()].copy_from_slice(line));
            }
            Err(ReadError::Corrupt { offset, .. }) => bytes.truncate(offset as usize),
            result => prop_assert!(result.is_ok(), "{result:?}"),
        }
        let (reread_commands, end_state) = read_commands(&bytes);
        prop_assert!(reread_commands == commands && matches!(end_state, Ok(EndState { torn_tail: None, .. })), "{end_state:?}");
    }

    #[test]
    fn manifest_is_rejected_or_lists_only_files_in_its_directory(
        lines in vec((vec(0..8usize, 0..3), 0..4u8, 0..4usize), 0..4),
    ) {
        const NAMES: [&str; 8] = ["a", "b.aof", "..", "/", "\"", "\\x00", " ", "#"];
        let format_line = |(name, sequence, kind): &(Vec<usize>, u8, usize)| {
            let name = String::from_iter(name.iter().map(|&index| NAMES[index]));
            format!("file {name} seq {sequence} type {}\n", &"bihx"[*kind..][..1])
        };
        if let Ok(manifest) = Manifest::parse(&String::from_iter(lines.iter().map(format_line))) {
            let directory = Path::new("/log");
            prop_assert!(manifest.resolve_paths(directory).iter().all(|path| path.parent() == Some(directory) && path.file_name().is_some()));
            prop_assert_eq!(Manifest::parse(&manifest.to_text()).unwrap(), Manifest { history_files: Vec::new(), ..manifest });
        }
    }
}
